"""Adapters come and go while requests run, and those that cannot be honoured are refused."""

import json
import pickle
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from polyport import LLM, LoRARequest, PolyportError, SamplingParams
from polyport.lora import slots
from support.adapters import ALL_LINEAR, make_adapter
from support.tiny_models import VOCABULARY, as_prompts, assert_logprobs_match, page_bytes, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def greedy(count):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=count, logprobs=1)


@pytest.fixture(scope="module")
def adapters(checkpoints, tmp_path_factory):
    root, kinds = tmp_path_factory.mktemp("adapters"), [ALL_LINEAR, ALL_LINEAR | {"modules_to_save": ["lm_head"]}]
    return [make_adapter(checkpoints.reference(), root / str(seed), seed, **kinds[seed % 2]) for seed in range(6)]


@pytest.fixture(scope="module")
def llm(checkpoints):
    with LLM(checkpoints.folder(), device="cpu", enable_lora=True, max_loras=2, max_lora_rank=8) as made:
        yield made


def test_new_weights_under_an_old_name_never_meet_old_pages(checkpoints, llm, tmp_path):
    prompts = as_prompts(random_tokens(100, 0))
    llm.generate(prompts, greedy(1))
    for seed in (0, 1):
        request, model = make_adapter(checkpoints.reference(), tmp_path / "same", seed, **ALL_LINEAR)
        first, again = (llm.generate(prompts, greedy(3), LoRARequest("same", 1, request.lora_path))[0] for _ in "12")
        assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 96)
        assert_logprobs_match(model, first, 3e-4)
    twin = LoRARequest("twin", 2, shutil.copytree(request.lora_path, tmp_path / "twin"))
    assert llm.generate(prompts, greedy(1), twin)[0].num_cached_tokens == 96


def test_a_third_adapter_waits_for_a_slot_and_disturbs_nobody(llm, adapters, monkeypatch):
    """It is copied a little in each step, while the others go on."""
    monkeypatch.setattr(slots, "_BYTES_PER_STEP", 4096)
    streams = [
        llm.stream(as_prompts(random_tokens(9, index))[0], greedy(count), adapters[index][0])
        for index, count in ((0, 120), (2, 20), (4, 5))
    ]
    long, short = next(streams[0]), next(streams[1])
    while not (late := next(streams[2])).outputs[0].token_ids:
        pass
    assert short.finished
    assert 25 < len(long.outputs[0].token_ids) < 100
    for stream, result, index in zip(streams, (long, short, late), (0, 2, 4), strict=True):
        list(stream)
        assert_logprobs_match(adapters[index][1], result, 3e-4)


def test_more_adapters_than_slots_or_host_memory_all_get_their_turn(checkpoints, adapters):
    """With preemption too, and room on the device for only one saved head at a time."""
    limits = {
        "max_loras": 3,
        "max_cpu_loras": 1,
        "kv_cache_memory_bytes": 6 * page_bytes(checkpoints.reference().config),
    }
    chosen = [adapters[index * index % 6 if index % 2 else index % 6] for index in range(18)]
    prompts = as_prompts(*(random_tokens(20 + index, index % 3) for index in range(18)))
    with LLM(checkpoints.folder(), device="cpu", enable_lora=True, **limits) as llm:
        llm.engine._runner.lora.slots.patch_budget = VOCABULARY * 64 * 5
        results = llm.generate(prompts, greedy(30), [request for request, _ in chosen])
        assert llm.engine.scheduler.preemptions > 0
        assert len(llm.engine.adapter_store._reads) == 1
        llm.engine.scheduler.audit()
    for (_, model), result in zip(chosen, results, strict=True):
        assert_logprobs_match(model, result, 3e-4)


def test_files_that_vanish_fail_only_their_own_request(checkpoints, adapters, tmp_path):
    doomed = LoRARequest("doomed", 9, shutil.copytree(adapters[0][0].lora_path, tmp_path / "doomed"))
    with LLM(checkpoints.folder(), device="cpu", enable_lora=True, max_cpu_loras=1) as llm:
        streams = [llm.stream({"prompt_token_ids": [1, 2]}, greedy(4), each) for each in (doomed, adapters[2][0])]
        shutil.rmtree(doomed.lora_path)
        failed, fine = (list(stream)[-1] for stream in streams)
    assert failed.outputs[0].finish_reason == "error"
    assert "doomed" in failed.outputs[0].stop_reason
    assert_logprobs_match(adapters[2][1], fine, 3e-4)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication"),
        ({"invented_next_year": True}, {}, "invented_next_year"),
        ({"r": 5}, {}, "has rank 4, and adapter_config.json says 5"),
        ({"lora_alpha": "big"}, {}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 1}}, {}, "adapter_config.json is not valid"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 65)}, r"shape \(4, 65\), where the base model needs \(any, 64\)"),
        ({}, {f"{Q}.lora_B.weight": None}, "needs both lora_A and lora_B"),
        ({}, {f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}, "not all finite"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "not a tensor of floats"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(9, 64), f"{Q}.lora_B.weight": torch.ones(64, 9)}, "raise max_lora_rank"),
        ({}, {f"{Q}.weight": torch.ones(64, 64)}, "replaces the weight of model.layers.0.self_attn.q_proj"),
        ({}, {f"{Q}.bias": torch.ones(64)}, "the base model's has none"),
        ({}, {f"{Q}.lora_E": torch.ones(4)}, "lora_E is of a kind"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(64)}, "model.norm, which is no layer"),
        ({}, {f"{Q.replace('.0.', '.7.')}.lora_A.weight": torch.ones(4, 64)}, r"layers\.7\.self_attn\.q_proj, which"),
        ({}, {"lm_head.weight": torch.ones(VOCABULARY + 1, 64)}, "resizes lm_head .* but not model.embed_tokens"),
        ({}, {"input_embeddings": torch.ones(1025, 64)}, "raise lora_extra_vocab_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, adapters, tmp_path, config, tensors, message):
    folder = shutil.copytree(adapters[0][0].lora_path, tmp_path / "adapter")
    file, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    save_file({name: each for name, each in (load_file(weights) | tensors).items() if each is not None}, weights)
    with pytest.raises(PolyportError, match=message):
        llm.generate("x", greedy(1), LoRARequest("bad", 1, folder))


def test_folders_as_people_have_them(llm, adapters, tmp_path):
    folder = shutil.copytree(adapters[0][0].lora_path, tmp_path / "adapter")
    file, request = folder / "adapter_config.json", LoRARequest("a", 1, folder)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert_logprobs_match(adapters[0][1], llm.generate("x", greedy(2), request)[0], 3e-4)
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(PolyportError, match=r"adapter_model\.safetensors is damaged"):
        llm.generate("x", greedy(1), request)
    weights.unlink()
    with pytest.raises(PolyportError, match="is no PEFT adapter"):
        llm.generate("x", greedy(1), request)
    (folder / "adapter_model.bin").write_bytes(pickle.dumps({"weights": print}))
    with pytest.raises(PolyportError, match=r"adapter_model\.bin is damaged"):
        llm.generate("x", greedy(1), request)


def test_requests_that_name_adapters_wrongly(checkpoints, llm, adapters):
    with pytest.raises(PolyportError, match="2 prompts and 1 adapters"):
        llm.generate(["x", "y"], greedy(1), [adapters[0][0]])
    with pytest.raises(PolyportError, match="must be a LoRARequest"):
        llm.generate("x", greedy(1), adapters[0][0].lora_path)
    with LLM(checkpoints.folder(), device="cpu") as plain, pytest.raises(PolyportError, match="enable_lora"):
        plain.generate("x", greedy(1), adapters[0][0])


def test_a_hub_name(llm, adapters, tmp_path, monkeypatch):
    """From a cache of the hub's own layout."""
    repository, commit = tmp_path / "models--someone--adapter", "0" * 40
    shutil.copytree(adapters[0][0].lora_path, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    [result] = llm.generate("x", greedy(2), LoRARequest("hub", 1, "someone/adapter"))
    assert_logprobs_match(adapters[0][1], result, 3e-4)
    with pytest.raises(PolyportError, match="'someone/else' is not a folder"):
        llm.generate("x", greedy(2), LoRARequest("hub", 1, "someone/else"))


def test_settings_that_trainers_leave_behind(llm, adapters, tmp_path):
    folder = shutil.copytree(adapters[0][0].lora_path, tmp_path / "adapter")
    file = folder / "adapter_config.json"
    left = {"unsloth_training_method": "qlora", "merge_weights": True, "loftq_config": {"loftq_bits": 4}}
    for start in (None, "Gaussian"):
        file.write_text(json.dumps(json.loads(file.read_text()) | left | {"init_lora_weights": start}))
        assert_logprobs_match(adapters[0][1], llm.generate("x", greedy(2), LoRARequest("a", 1, folder))[0], 3e-4)


def test_other_files_may_change_while_a_request_waits(checkpoints, adapters, tmp_path):
    logged = LoRARequest("logged", 9, shutil.copytree(adapters[0][0].lora_path, tmp_path / "logged"))
    with LLM(checkpoints.folder(), device="cpu", enable_lora=True, max_cpu_loras=1) as llm:
        streams = [llm.stream("x", greedy(4), each) for each in (logged, adapters[2][0])]
        (logged.lora_path / "trainer_log.jsonl").write_text("{}")
        [result] = list(streams[0])[-1:]
    assert result.outputs[0].finish_reason == "length"
    assert_logprobs_match(adapters[0][1], result, 3e-4)


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_chat_template_with_no_vocabulary(llm, adapters, tmp_path, file):
    request = LoRARequest("a", 1, shutil.copytree(adapters[0][0].lora_path, tmp_path / "adapter"))
    template, messages = "!{{ messages[0].content }}", [{"role": "user", "content": "a"}]
    (request.lora_path / file).write_text(template if "jinja" in file else json.dumps({"chat_template": template}))
    before, own, after = (llm.chat(messages, greedy(1), each)[0].prompt for each in (None, request, None))
    assert before == after != own == "!a"
