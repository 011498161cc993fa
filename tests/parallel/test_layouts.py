"""Real processes over gloo give the dense references' log-probabilities, in every layout and for every family."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

from polyport import LLM, PolyportError, SamplingParams
from polyport.cli import app
from polyport.engine import startup
from polyport.engine.capacity import fit_capacity
from support.adapters import ALL_LINEAR, make_adapter
from support.drafts import Scripted, at_random
from support.tiny_models import FAMILIES, VOCABULARY, as_prompts, assert_logprobs_match, random_tokens

pytestmark = [pytest.mark.usefixtures("reused_workers"), pytest.mark.filterwarnings("ignore::UserWarning")]
SHIFT = {"enable_shift_parallel": True, "shift_parallel_threshold": 6}
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "tensor-4": {"tensor_parallel_size": 4},
    "scattered": {"tensor_parallel_size": 2, "enable_sequence_parallel": True},
    "ulysses": {"ulysses_sequence_parallel_size": 2},
    "shift": {"ulysses_sequence_parallel_size": 2, "tensor_parallel_size": 2, **SHIFT},
    "pipeline": {"pipeline_parallel_size": 2},
    "pipeline-shift": {"pipeline_parallel_size": 2, "ulysses_sequence_parallel_size": 2, **SHIFT},
    "replicas": {"data_parallel_size": 2},
    "replicas-tensor": {"data_parallel_size": 2, "tensor_parallel_size": 2},
}
LIMITS = {"device": "cpu", "max_num_batched_tokens": 23, "max_num_seqs": 4, "distributed_timeout_seconds": 120}
FOUR_HEADS = [name for name in FAMILIES if name != "llama-biased"]
CASES = [
    *((family, layout) for family in FOUR_HEADS for layout in ("tensor", "shift")),
    *((family, "pipeline") for family in FAMILIES if "swiftkv" not in family),
    *((family, layout) for family in ("qwen2", "qwen3.5-moe") for layout in list(LAYOUTS)[1:4]),
    *(("qwen3.5", layout) for layout in list(LAYOUTS)[6:]),
]


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": 7, "logprobs": 2} | options)


def mixed_requests():
    """Chunks, a prefix hit, a lone token, and a scored prompt that arrives while the others decode."""
    shared = random_tokens(35, seed=0)
    prompts = as_prompts(shared + random_tokens(9, 1), [7], shared + random_tokens(11, 2), random_tokens(13, 3))
    return [*prompts, *as_prompts(random_tokens(30, 4))], [greedy(max_tokens=n) for n in (16, 3, 9, 12)] + [
        greedy(prompt_logprobs=1)
    ]


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_logprobs(checkpoints, family, layout):
    prompts, params = mixed_requests()
    with LLM(checkpoints.folder(family), **LIMITS, **LAYOUTS[layout]) as llm:
        results = llm.generate(prompts, params)
        plain = llm.generate(prompts, [greedy(max_tokens=each.max_tokens, logprobs=None) for each in params])
        llm.engine.scheduler.audit()
    assert plain[0].num_cached_tokens == 32 or "replicas" in layout
    assert tokens_of(plain) == tokens_of(results)
    for result in results:
        assert_logprobs_match(checkpoints.reference(family), result, 3e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama-biased", {"tensor_parallel_size": 3}),
        ("llama-biased", {"ulysses_sequence_parallel_size": 3, **SHIFT}),
        ("qwen3.5", {"pipeline_parallel_size": 3}),
        ("qwen3.5", {"pipeline_parallel_size": 2, "pipeline_layer_partition": "1,2"}),
        ("swiftkv-deep", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
    ],
)
def test_odd_splits_with_preemption(checkpoints, monkeypatch, family, layout):
    """The first family's vocabulary does not divide, it has one KV head, and its head is tied."""
    prompts, params = mixed_requests()
    monkeypatch.setattr(startup, "fit_capacity", lambda *args: replace(fit_capacity(*args), pages=5))
    with LLM(checkpoints.folder(family), **LIMITS, **layout, max_model_len=64) as llm:
        results = llm.generate(prompts, params)
        assert llm.engine.scheduler.preemptions > 0 or llm.engine.capacity.pages > 5
    for result in results:
        assert_logprobs_match(checkpoints.reference(family), result, 3e-4)


@pytest.mark.parametrize("layout", ["tensor", "shift", "pipeline", "replicas"])
def test_adapters(checkpoints, tmp_path, layout):
    base = checkpoints.reference("ernie")
    kinds = [
        ALL_LINEAR | {"use_dora": True, "bias": "all"},
        ALL_LINEAR | {"lora_bias": True, "rank_pattern": {"k_proj": 9}},
        {"target_modules": ["embed_tokens", "lm_head"], "tokens": VOCABULARY + 3, "use_dora": True},
    ]
    made = [make_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    requests, models = zip(*made, (None, base), made[0], strict=True)
    prompts, params = mixed_requests()
    prompts[2]["prompt_token_ids"][-1] = VOCABULARY + 1
    with LLM(checkpoints.folder("ernie"), **LIMITS, **LAYOUTS[layout], enable_lora=True, max_loras=2) as llm:
        for model, result in zip(models, llm.generate(prompts, params, list(requests)), strict=True):
            assert_logprobs_match(model, result, 5e-4)


@pytest.mark.parametrize("layout", ["pipeline", "shift", "pipeline-shift"])
def test_mtp_drafts_are_the_dense_references(checkpoints, layout):
    model, (prompts, params) = checkpoints.reference("qwen3.5"), mixed_requests()
    with LLM(checkpoints.folder("qwen3.5"), device="cpu") as llm:
        plain = llm.generate(prompts, params)
    with LLM(checkpoints.folder("qwen3.5"), **LIMITS, **LAYOUTS[layout], speculative_config={"method": "mtp"}) as llm:
        heads, truth, proposals = llm.engine.drafter, Scripted(plain, at_random(0)), []

        class Watched:
            def propose(self, answer):
                proposals.append((list(answer.tokens), heads.propose(answer)))
                return truth.propose(answer)

        llm.engine.drafter = Watched()
        assert tokens_of(llm.generate(prompts, params)) == tokens_of(plain)
        assert llm.acceptance_rate > 0.3
    assert sum(len(drafts) == 3 for _, drafts in proposals) > 5
    for tokens, drafts in proposals:
        assert drafts == [int(logits.argmax()) for logits in model.guess(tokens, len(drafts))]


@pytest.mark.parametrize("layout", ["tensor", "pipeline", "replicas"])
def test_sampling_stops_grammars_and_aborts_are_as_on_one_device(checkpoints, layout):
    params = [
        SamplingParams(seed=1, n=3, max_tokens=12, frequency_penalty=1.5, top_k=20),
        SamplingParams(seed=2, max_tokens=20, structured_outputs={"regex": "[a-c]{5}x"}),
        SamplingParams(seed=3, max_tokens=300, stop=["e", "t", "a"], ignore_eos=True),
        SamplingParams(seed=4, max_tokens=20, structured_outputs={"choice": ["yes", "no"]}),
    ]

    def texts(**options):
        with LLM(checkpoints.folder(), **LIMITS, **options) as llm:
            abandoned = [llm.stream("a long prompt " * 5, greedy(max_tokens=200)) for _ in range(3)]
            for stream in abandoned * 2:
                next(stream)
            for stream in abandoned:
                stream.close()
            return [output.text for result in llm.generate(["Hello"] * 4, params) for output in result.outputs]

    assert texts(**LAYOUTS[layout]) == texts()


def test_dummy_weights_are_the_same_however_they_are_split(checkpoints):
    def logprob(**layout):
        with LLM(checkpoints.folder("qwen3.5-moe"), load_format="dummy", **LIMITS, **layout) as llm:
            return (
                llm.generate("Hi", greedy(max_tokens=1, prompt_logprobs=0))[0].prompt_logprobs[1].popitem()[1].logprob
            )

    assert logprob(**LAYOUTS["tensor"]) == pytest.approx(logprob(), abs=1e-4)


def test_replicas_share_the_load_and_keep_a_prefix_together(checkpoints):
    prefixes = [random_tokens(200, seed) for seed in range(2)]
    with LLM(checkpoints.folder(), device="cpu", data_parallel_size=2) as llm:
        streams = [llm.stream({"prompt_token_ids": each}, greedy(max_tokens=30)) for each in prefixes]
        for stream in streams:
            next(stream)
        assert llm.engine.scheduler.running == 1
        assert [list(stream)[-1].finished for stream in streams] == [True, True]
        later = llm.generate(as_prompts(*([*each, index] for index in range(2) for each in prefixes[::-1])), greedy())
    assert [result.num_cached_tokens for result in later] == [192] * 4


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", {"tensor_parallel_size": 3}, "tensor_parallel_size is 3, .* choose from 1, 2, 4"),
        ("llama-biased", LAYOUTS["shift"], "times ulysses_sequence_parallel_size is 4, .* choose from 1, 3"),
        ("llama", {"pipeline_parallel_size": 3}, "at most 2 stages"),
        ("llama", {"pipeline_parallel_size": 2, "pipeline_layer_partition": "2,1"}, "add up to 2"),
        ("llama", SHIFT, "needs a ulysses_sequence_parallel_size"),
        ("llama", {"tensor_parallel_size": 2, "distributed_executor_backend": "torchrun"}, "2 processes from torchrun"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_weight_is_read(checkpoints, tmp_path, family, layout, message):
    folder = checkpoints.edited(tmp_path, family)
    (folder / "model.safetensors").unlink()
    with pytest.raises(PolyportError, match=message):
        LLM(folder, device="cpu", **layout)


def test_the_explain_command_shows_the_first_ranks_share(checkpoints):
    def explain(*flags):
        return CliRunner().invoke(app, ["explain", str(checkpoints.folder()), "--device", "cpu", *flags])

    assert "AllReduce" not in explain().stdout
    assert "AllReduce" in explain("--tensor-parallel-size", "2").stdout
    assert "ToOwnHeads" in explain("--ulysses-sequence-parallel-size", "2", "--pipeline-parallel-size", "2").stdout
    assert explain("--tensor-parallel-size", "3").exit_code
