"""Vision models through the whole engine, against transformers."""

import asyncio
import copy
import importlib
import json
import shutil

import pytest
from PIL import Image

from polyport import LLM, AsyncLLM, SamplingParams
from polyport.recording import Recording
from polyport.vision.patch_tower import PatchTower
from support.adapters import make_adapter
from support.platforms import HAS_GPU, HostPlatform, triton_platform
from support.tiny_models import assert_logprobs_match, page_bytes
from support.tiny_vision import IMAGE_ID, noise, vision_checkpoint, with_images

FAMILIES = ("idefics3", "smolvlm", "qwen3.5", "qwen3.5-moe")
WIDE, TALL, SMALL = noise(70, 41, 1), noise(25, 90, 2), noise(9, 7, 3)
REQUESTS = [
    ("Look at (<image>) and then at (<image>): which of them is larger?", [WIDE, TALL]),
    ("No image here, only text.", []),
    ("<image>", [SMALL]),
    ("Look at (<image>) and then at (<image>): which of them is brighter?", [WIDE, TALL]),
    ("(<image>) (<image>) (<image>)", [SMALL, WIDE, SMALL]),
]


def greedy(**options):
    banned = {IMAGE_ID: -100}  # transformers would look for one more image
    return SamplingParams(
        **{"temperature": 0, "max_tokens": 6, "logprobs": 2, "logit_bias": banned} | options, ignore_eos=True
    )


def check(checkpoint, llm, requests, params, tolerance=3e-4):
    results = llm.generate([with_images(*request) for request in requests], params)
    for request, result in zip(requests, results, strict=True):
        assert_logprobs_match(checkpoint.seeing(*request), result, tolerance)
    llm.engine.scheduler.audit()
    return results


@pytest.fixture
def encoded_pictures(monkeypatch):
    seen, encode = [], PatchTower.encode
    monkeypatch.setattr(PatchTower, "encode", lambda self, pictures: seen.extend(pictures) or encode(self, pictures))
    return seen


@pytest.fixture
def tower_replays(monkeypatch):
    """The rows of each."""
    seen, replay = [], Recording.replay

    def spy(self, batch):
        if batch.sequences == 32:
            seen.append(batch.rows)
        return replay(self, batch)

    monkeypatch.setattr(Recording, "replay", spy)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_prefix_hits_and_prompt_logprobs(checkpoints, family, encoded_pictures):
    checkpoint = vision_checkpoint(checkpoints, family)
    with LLM(checkpoint.folder, device="cpu", max_num_batched_tokens=23) as llm:
        check(checkpoint, llm, REQUESTS, greedy(prompt_logprobs=1))
        results = check(checkpoint, llm, REQUESTS, greedy(n=2, temperature=1, seed=0))
    last_image_token = max(at for at, token in enumerate(results[0].prompt_token_ids) if token == IMAGE_ID)
    assert results[0].num_cached_tokens > last_image_token
    assert len(encoded_pictures) == 3


@pytest.mark.parametrize("family", ["idefics3", "qwen3.5"])
def test_preemption_with_embeddings_that_were_dropped(checkpoints, family, monkeypatch, encoded_pictures):
    monkeypatch.setattr("polyport.engine.images.KEPT_IMAGE_ROWS", 0)
    checkpoint = vision_checkpoint(checkpoints, family)
    requests = [(f"{seed} (<image>) (<image>)", [noise(70, 41, seed), noise(30, 9, seed)]) for seed in range(3)]
    room = 14 * page_bytes(checkpoint.model.config.text_config)
    options = {"kv_cache_memory_bytes": room, "enable_prefix_caching": False, "max_num_batched_tokens": 40}
    with LLM(checkpoint.folder, device="cpu", **options) as llm:
        check(checkpoint, llm, requests, greedy(max_tokens=45))
        assert llm.engine.scheduler.preemptions
    assert len(encoded_pictures) > 6


def test_prefix_hits_inside_many_images_stay_within_the_kept_rows(checkpoints, monkeypatch):
    monkeypatch.setattr("polyport.engine.images.KEPT_IMAGE_ROWS", 150)
    checkpoint, alive, encode = vision_checkpoint(checkpoints, "qwen3.5"), [], PatchTower.encode

    def spy(self, pictures):
        kept = llm.engine._runner._inputs._images._kept
        alive.append(sum(map(len, kept.values())) + sum(len(each.places) for each in pictures))
        return encode(self, pictures)

    monkeypatch.setattr(PatchTower, "encode", spy)
    requests = [("a" * 17 + "<image>what?", [noise(64, 64, seed)]) for seed in range(12)]
    with LLM(checkpoint.folder, device="cpu", max_num_batched_tokens=256) as llm:
        results = [check(checkpoint, llm, requests, greedy(max_tokens=1)) for _ in range(2)][1]
    assert all(IMAGE_ID in each.prompt_token_ids[each.num_cached_tokens :] for each in results)
    assert all(each.num_cached_tokens > 17 for each in results)
    assert max(alive) <= 150 < sum(each.prompt_token_ids.count(IMAGE_ID) for each in results)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_own_template_and_image_settings(checkpoints, tmp_path):
    base, messages = vision_checkpoint(checkpoints), [{"role": "user", "content": "a"}]
    folder = shutil.copytree(base.folder, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "base {{ messages[0].content }}"}))
    request, model = make_adapter(base.model, tmp_path / "a", target_modules=r".*text_model.*q_proj")
    own = copy.copy(base)
    own.model, own.images, own.tokenizer = model.base_model.model, *copy.deepcopy((base.images, base.tokenizer))
    own.images.image_mean, own.images.resample = (0.1, 0.9, 0.2), Image.Resampling.NEAREST
    own.tokenizer.chat_template = "own {{ messages[0].content }}"
    with LLM(folder, device="cpu", enable_lora=True) as llm:
        assert llm.chat(messages, greedy(), request)[0].prompt == "base a"
        llm.generate(with_images(*REQUESTS[0]), greedy(), request)  # which fills all three caches
        for part in (own.images, own.tokenizer):
            part.save_pretrained(request.lora_path)
        assert llm.chat(messages, greedy(), request)[0].prompt == "own a"
        [result] = llm.generate(with_images(*REQUESTS[0]), greedy(), request)
        assert_logprobs_match(own.seeing(*REQUESTS[0]), result, 3e-4)
        check(base, llm, REQUESTS[:1], greedy())


@pytest.mark.parametrize("family", ["idefics3", "qwen3.5"])
def test_a_red_image_and_then_a_blue_one_of_the_same_size(checkpoints, family):
    checkpoint = vision_checkpoint(checkpoints, family)
    text = "Sixteen or more tokens come first. (<image>) And as many follow the image."
    red, blue = ([(text, [Image.new("RGB", (40, 30), colour)])] for colour in ("red", "blue"))
    with LLM(checkpoint.folder, device="cpu") as llm:
        first, second, again = (check(checkpoint, llm, each, greedy())[0] for each in (red, blue, blue))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert second.num_cached_tokens <= second.prompt_token_ids.index(IMAGE_ID) < again.num_cached_tokens


def test_pictures_reach_an_engine_in_another_process(checkpoints):
    async def answer(llm):
        return [result async for result in llm.generate(with_images(*REQUESTS[0]), greedy())][-1]

    checkpoint = vision_checkpoint(checkpoints, "qwen3.5")
    with AsyncLLM(checkpoint.folder, device="cpu") as llm:
        assert_logprobs_match(checkpoint.seeing(*REQUESTS[0]), asyncio.run(answer(llm)), 3e-4)


def test_salts_share_no_embeddings(checkpoints, encoded_pictures):
    with LLM(vision_checkpoint(checkpoints).folder, device="cpu") as llm:
        for salt in "aba":
            llm.generate(with_images("<image>", WIDE.copy()) | {"cache_salt": salt}, greedy(prompt_logprobs=0))
    assert len(encoded_pictures) == 2


@pytest.mark.parametrize("family", ["idefics3", "qwen3.5"])
def test_passes_are_bounded(checkpoints, family, monkeypatch):
    checkpoint, platform = vision_checkpoint(checkpoints, family), HostPlatform()
    platform.max_batched_tokens, passes, forward = 48, [], PatchTower.forward
    monkeypatch.setattr(PatchTower, "forward", lambda self, batch, *x: passes.append(batch) or forward(self, batch, *x))
    requests = [("(<image>)" * 6, [WIDE, *(noise(9, 7, seed) for seed in range(4)), TALL])]
    with LLM(checkpoint.folder, device=platform, max_num_batched_tokens=512) as llm:
        check(checkpoint, llm, requests, greedy(max_tokens=1))
    assert all(batch.rows <= 48 or batch.sequences == 1 for batch in passes)
    assert any(batch.sequences > 1 for batch in passes)


@pytest.mark.parametrize("family", FAMILIES if HAS_GPU else ["idefics3", "qwen3.5"])
def test_gpu(checkpoints, family, tower_replays):
    """In Triton's interpreter, where there is no GPU."""
    checkpoint = vision_checkpoint(checkpoints, family)
    options = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
    with LLM(checkpoint.folder, device=triton_platform(), **options) as llm:
        for requests in (
            [REQUESTS, REQUESTS[::-1]] if HAS_GPU else [[("(<image>) or (<image>)", [noise(30, 9), SMALL])]]
        ):
            check(checkpoint, llm, requests, greedy(max_tokens=6 if HAS_GPU else 2), 1e-3)
    assert bool(tower_replays) == HAS_GPU


def setups():
    for vendor in ("nvidia", "rocm", "xpu", "musa", "iluvatar", "ascend"):
        module = importlib.import_module(f"standins.{vendor}")
        chip = "sm90" if vendor == "nvidia" else next(iter(module.SETUPS))
        yield pytest.param(module.DEVICE, module.SETUPS[chip], id=vendor)


@pytest.mark.parametrize("family", ["idefics3-128", "qwen3.5-128"])
@pytest.mark.parametrize(("device", "setup"), list(setups()))
def test_emulated(checkpoints, family, device, setup, tower_replays):
    checkpoint = vision_checkpoint(checkpoints, family)
    requests = [REQUESTS[0], REQUESTS[2], ("<image>", [noise(50, 50)])]
    with setup(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("polyport.vision.patch_tower._REPLAY_ROWS", (128, 256))
        with LLM(checkpoint.folder, device=device, dtype="float16", max_num_batched_tokens=64, max_num_seqs=2) as llm:
            results = [llm.generate(with_images(*request), greedy(max_tokens=3))[0] for request in requests]
    for request, result in zip(requests, results, strict=True):
        assert_logprobs_match(checkpoint.seeing(*request), result, 0.08)
    # Elsewhere the tower needs a kernel that no graph can hold: a vendor's, or the reference in Triton's place.
    recorded = {"cuda", "xpu", "musa", "iluvatar"} if family == "idefics3-128" else {"xpu"}
    assert device not in recorded or set(tower_replays) == {128, 256}
