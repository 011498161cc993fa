"""`AsyncLLM` gives what `LLM` gives."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from polyport import LLM, AsyncLLM, PolyportError, SamplingParams
from polyport.remote.job import Job
from support.servers import eventually, has_ended
from support.tiny_models import assert_logprobs_match

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
ENDLESS = replace(GREEDY, max_tokens=None)
OPTIONS = {"device": "cpu", "max_num_seqs": 4, "enable_prefix_caching": False}


@pytest.fixture(scope="module")
def folder(checkpoints, tmp_path_factory):
    return checkpoints.edited(tmp_path_factory.mktemp("async"), max_position_embeddings=2**17)


@pytest.fixture(scope="module")
def llm(folder):
    with AsyncLLM(folder, **OPTIONS) as llm:
        yield llm


async def last(updates):
    texts = [(result, result.outputs[0].text) async for result in updates]
    assert all(texts[-1][1].startswith(text) for _, text in texts)
    return texts[-1][0]


async def idle(llm):
    async with asyncio.timeout(30):
        while llm.engine.statistics.used_pages:
            await asyncio.sleep(0.01)


def test_results_are_those_of_llm(llm, folder):
    with LLM(folder, **OPTIONS) as local:
        stop = local.generate("Hi", GREEDY)[0].outputs[0].text.strip("\ufffd")[3:5]
        params = [
            replace(ENDLESS, stop=stop),
            replace(GREEDY, temperature=1, seed=5, n=3, presence_penalty=1),
            SamplingParams(seed=1, structured_outputs={"regex": "[a-z]{9}"}),
        ]
        expected = [local.generate("Hi", each)[0] for each in params] + local.chat(
            [{"role": "user", "content": "Hi"}], GREEDY
        )

    async def run():
        results = [await last(llm.generate("Hi", each)) for each in params]
        await idle(llm)
        return [*results, await last(llm.chat([{"role": "user", "content": "Hi"}], GREEDY))]

    assert asyncio.run(run()) == expected
    assert "token_mask" in llm.explain()


def test_logprobs_are_those_of_transformers(llm, checkpoints):
    result = asyncio.run(last(llm.generate("Hello", replace(GREEDY, n=2, logprobs=2, prompt_logprobs=1))))
    assert len(result.prompt_logprobs) == 5
    assert_logprobs_match(checkpoints.reference(), result, 2e-4)


def test_each_way_to_abort_frees_the_pages(llm):
    async def run():
        named, closed = llm.generate("a", ENDLESS, "name"), llm.generate("b", ENDLESS)
        cancelled = asyncio.create_task(last(llm.generate("c", ENDLESS)))
        await asyncio.gather(anext(named), anext(closed))
        with pytest.raises(PolyportError, match="in use"):
            await anext(llm.generate("a", GREEDY, "name"))
        await llm.abort("name")
        await closed.aclose()
        cancelled.cancel()
        assert (await last(named)).outputs[0].finish_reason == "abort"
        await idle(llm)

    asyncio.run(run())


def test_an_id_may_be_used_again_as_soon_as_it_is_aborted(llm):
    async def run():
        first = asyncio.create_task(last(llm.generate("a", GREEDY, "name")))
        await asyncio.sleep(0)  # its prompt is now being read
        await llm.abort("name")
        return await last(llm.generate("b", GREEDY, "name")), await first

    ends = [(result.request_id, result.outputs[0].finish_reason) for result in asyncio.run(run())]
    assert ends == [("name", "length"), ("name", "abort")]


def test_a_bad_request_harms_no_other(llm):
    """The prompt that is aborted is larger than the socket's buffer."""

    async def run():
        bad = [SamplingParams(structured_outputs={"regex": "("}), SamplingParams(logit_bias={999: 1})]
        large = asyncio.create_task(last(llm.generate({"prompt_token_ids": [257] * 10**5}, GREEDY, "large")))
        async with asyncio.timeout(30):
            while not isinstance(llm._named.get("large"), Job):
                await asyncio.sleep(0)
        await llm.abort("large")
        results = await asyncio.gather(
            *(last(llm.generate("Hi", each)) for each in [*bad, GREEDY]), return_exceptions=True
        )
        return [*results, await large]

    first, second, good, aborted = asyncio.run(run())
    assert ("cannot be used" in str(first), "logit_bias" in str(second)) == (True, True)
    assert [each.outputs[0].finish_reason for each in (good, aborted)] == ["length", "abort"]


def test_closing_ends_requests_and_the_process(llm):
    async def run():
        await anext(updates := llm.generate("a", ENDLESS))
        llm.close()
        for each in (updates, llm.generate("a")):
            with pytest.raises(PolyportError, match="closed"):
                await last(each)

    asyncio.run(run())
    assert llm.engine.process.returncode == 0


def test_an_error_at_start_reaches_the_caller(tmp_path):
    with pytest.raises(PolyportError, match=r"config\.json"):
        AsyncLLM(tmp_path, device="cpu")


def test_no_orphan_is_left_even_while_it_starts(folder):
    start = f"from polyport.remote.client import EngineClient; engine = EngineClient({str(folder)!r}, {OPTIONS})"
    code = f"{start}; print(engine.process.pid); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        engine = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    eventually(lambda: has_ended(engine))
