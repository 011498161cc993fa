"""What a new user brings: a script written for vLLM, and model folders as they are found."""

import json
import shutil

import huggingface_hub.constants
import pytest

from polyport import LLM, PolyportError, SamplingParams, TextPrompt, TokensPrompt
from polyport.inputs import TokensPrompt as AlsoTokensPrompt
from polyport.lora.request import LoRARequest
from polyport.outputs import RequestOutput
from support.adapters import ALL_LINEAR, make_adapter
from support.tiny_models import TEMPLATE, assert_logprobs_match, byte_tokenizer, expected_logprobs

HELLO = [{"role": "user", "content": "Hello"}]
SCORED = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=1, ignore_eos=True)


def test_a_script_for_vllm_runs(checkpoints, tmp_path):
    made, adapted = make_adapter(checkpoints.reference(), tmp_path / "adapter", 0, **ALL_LINEAR)
    tuning = {"swap_space": 4, "disable_log_stats": True, "enable_chunked_prefill": True, "tokenizer_mode": "auto"}
    with LLM(model=checkpoints.folder(), device="cpu", enable_lora=True, generation_config="vllm", **tuning) as llm:
        params = llm.get_default_sampling_params()
        params.temperature, params.max_tokens, params.logprobs, params.prompt_logprobs = 0, 3, 2, 1
        prompts = [TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=[5, 6])]
        results = llm.generate(prompts, sampling_params=params, lora_request=LoRARequest("a", 1, made.lora_path))
        streamed = list(llm.stream("Hi", params))[-1]
    assert len({result.request_id for result in results}) == 2 and AlsoTokensPrompt is TokensPrompt
    for result, model in ((results[0], adapted), (results[1], adapted), (streamed, checkpoints.reference())):
        assert isinstance(result, RequestOutput)
        [output], prompt = result.outputs, result.prompt_token_ids
        rows = expected_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 : -1]
        expected = sum(row[token].item() for row, token in zip(rows, output.token_ids, strict=True))
        assert output.cumulative_logprob == pytest.approx(expected, abs=1e-3)
        entries = [pair for position in (*result.prompt_logprobs[1:], *output.logprobs) for pair in position.items()]
        assert [entry.decoded_token for _, entry in entries] == [byte_tokenizer().decode([t]) for t, _ in entries]


def test_an_argument_of_vllms_that_would_change_the_result_is_refused():
    with pytest.raises(PolyportError, match=r"hf_overrides=.* is not supported"):
        LLM("any", hf_overrides={"rope_theta": 1})


def assert_chats_as_transformers(checkpoints, model):
    with LLM(model, device="cpu") as llm:
        [result] = llm.chat(HELLO, SCORED)
    assert result.prompt == "<|start|>user:Hello<|end|><|start|>assistant:"
    assert_logprobs_match(checkpoints.reference("qwen2"), result, 2e-4)


def test_a_sharded_snapshot_of_links_loads_offline_by_name(checkpoints, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for index, file in enumerate(checkpoints.folder("qwen2").iterdir()):
        shutil.copy(file, repository / "blobs" / str(index))
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    before = sorted(tmp_path.rglob("*"))
    assert_chats_as_transformers(checkpoints, "someone/tiny")
    assert sorted(tmp_path.rglob("*")) == before  # so it may be read-only


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_folder_that_was_edited_on_windows_loads(checkpoints, tmp_path, place):
    folder = shutil.copytree(checkpoints.folder("qwen2"), tmp_path / "my model (é)")
    (folder / "chat_template.jinja").unlink()
    file = folder / place
    settings = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(TEMPLATE + "\n" if file.suffix == ".jinja" else json.dumps(settings | {"chat_template": TEMPLATE}))
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert_chats_as_transformers(checkpoints, folder)


def test_a_prompt_that_is_far_too_long_is_not_tokenised_whole(checkpoints, monkeypatch):
    with LLM(checkpoints.folder(), device="cpu", max_model_len=500) as llm:
        lengths, encode = [], llm.get_tokenizer().encode
        monkeypatch.setattr(
            llm.get_tokenizer(), "encode", lambda x, **rest: lengths.append(len(x)) or encode(x, **rest)
        )
        with pytest.raises(PolyportError, match="too long"):
            llm.generate("word " * 9000)
        assert sum(lengths) < 9000
        assert len(llm.prompts.read("<|start|>" * 499).token_ids) == 499
