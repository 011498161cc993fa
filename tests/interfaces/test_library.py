"""`polyport.ops` without the engine, and transformers models on our attention."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import polyport.transformers  # noqa: F401 (registers the implementation)
from polyport import PolyportError, ops
from standins.common import attend, rotate
from support.platforms import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
HEADS = {"dtype": torch.float32, "heads": 4, "kv_heads": 2, "head_dim": 32}
TEXT = {
    "vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None,
}  # fmt: skip
MODELS = {
    "llama": TEXT,
    "gemma2": TEXT | {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 20},
    "qwen2_moe": TEXT | {"use_sliding_window": True, "sliding_window": 5, "num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": TEXT | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}


def random_qkv(rows):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, heads, 32, generator=generator) for heads in (4, 2, 2)]


@pytest.fixture(scope="module")
def layer():
    rope, attention = ops.Rope(**HEADS, theta=1e4, max_positions=64), ops.PagedAttention(**HEADS, scale=0.2, sinks=True)
    return ops.bind(rope, ops.CacheWrite(**HEADS), attention, device="cpu", pages=4)


def test_rope_cache_and_attention_over_two_steps(layer):
    (q, k, v), sinks = random_qkv(21), torch.tensor([0.0, 1.0, 2.0, 3.0])
    steps = [(slice(0, 20), layer.batch([20], page_table=[[3, 1]])), (slice(20, 21), layer.batch([1], [21], [[3, 1]]))]
    actual = torch.cat([layer(batch, q[rows], k[rows], v[rows], sinks=sinks) for rows, batch in steps])
    angles = torch.arange(21)[:, None] * 1e4 ** -(torch.arange(16) / 16)
    turned = [rotate(x, angles.cos(), angles.sin(), interleaved=False) for x in (q, k)]
    torch.testing.assert_close(actual, attend(*turned, v, 0.2, causal=True, sinks=sinks), atol=1e-5, rtol=0)
    assert torch.equal(q, random_qkv(21)[0])
    assert "cpu.DecodeAttention" in layer.explain()


def test_a_chosen_format_is_obeyed_and_pages_can_be_copied():
    write = ops.bind(ops.CacheWrite(**HEADS, page_size=64), device=torch.device("cpu"), pages=3)
    q, k, v = random_qkv(64)
    write(write.batch([64], page_table=[[2]]), q, k, v)
    write.copy_pages([2], [0])
    assert write.cache.keys.is_contiguous()
    assert ops.bind(ops.CacheWrite(**HEADS), device=torch.device("cpu"), pages=1).platform is write.platform
    assert torch.equal(write.cache.keys[0], k)
    assert torch.equal(write.cache.values[0], v)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.batch([20], page_table=[[0]]), "needs 2 pages"),
        (lambda layer: layer.batch([2], page_table=[[4]]), "from 0 to 3"),
        (lambda layer: layer.batch([2]), "page_table"),
        (lambda layer: layer.batch([3], [2], [[0]]), "at least as long"),
        (lambda layer: layer.batch([1], [65], [[0, 1, 2, 3, 0]]), "positions"),
        (lambda layer: layer(layer.batch([2], None, [[0]]), *random_qkv(2)), "sinks"),
        (lambda layer: layer(layer.batch([2], None, [[0]]), *random_qkv(3), sinks=torch.ones(4)), "q must be"),
        (lambda layer: ops.bind(ops.CacheWrite(**HEADS)), "pages"),
        (lambda layer: ops.bind(ops.Attention(**HEADS | {"heads": 3}, scale=1)), "multiple"),
        (lambda layer: ops.bind(ops.Rope(**HEADS, theta=1, max_positions=9, rotary_dim=64)), "rotate"),
        (
            lambda layer: layer(
                ops.bind(ops.CacheWrite(**HEADS), pages=9).batch([2], None, [[8]]), *random_qkv(2), sinks=torch.ones(4)
            ),
            "another",
        ),
    ],
)
def test_misuse_is_an_error_not_a_stray_write(layer, misuse, message):
    with pytest.raises(PolyportError, match=message):
        misuse(layer)


def pair(kind, config, auto=AutoModelForCausalLM):
    """The same weights on our attention, and on transformers' eager one."""
    for implementation in ("polyport", "eager"):
        torch.manual_seed(0)
        yield (
            auto.from_config(AutoConfig.for_model(kind, **config), attn_implementation=implementation).to(DEVICE).eval()
        )


def padded(side):
    tokens = torch.randint(2, 50, (3, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) < torch.tensor([12, 12, 12] if side == "none" else [12, 7, 1])[:, None]
    return {
        "input_ids": tokens.to(DEVICE),
        "attention_mask": (mask.flip(1) if side == "left" else mask).long().to(DEVICE),
    }


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_decoders(kind, side):
    inputs = padded(side)
    ours, theirs = (model(**inputs).logits[inputs["attention_mask"] > 0] for model in pair(kind, MODELS[kind]))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "side"), [("llama", "none"), ("gemma2", "left"), ("gpt_oss", "left")])
def test_generating_with_transformers_own_cache(kind, side, cache):
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    ours, theirs = (torch.stack(model.generate(**padded(side), **options).logits) for model in pair(kind, MODELS[kind]))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_a_vit():
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ours, theirs = (model(pixels)[0] for model in pair("vit", ENCODER | {"image_size": 32, "patch_size": 8}, AutoModel))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "layoutlm", "modernbert"])
def test_a_padded_encoder(kind):
    """LayoutLM does not say whether it is causal, and ModernBERT has a two-sided window."""
    config, inputs = ENCODER | {"vocab_size": 50, "pad_token_id": 0, "local_attention": 6}, padded("right")
    ours, theirs = (model(**inputs)[0][inputs["attention_mask"] > 0] for model in pair(kind, config, AutoModel))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@torch.inference_mode()
def test_a_users_own_mask_is_read_afresh():
    models, tokens = list(pair("llama", TEXT)), padded("none")["input_ids"][:1]
    mask = torch.zeros(1, 1, 12, 12, device=DEVICE)
    for hidden in (0, 3):
        mask[..., :hidden] = -1e30
        torch.testing.assert_close(*(model(tokens, attention_mask=mask).logits for model in models), atol=2e-4, rtol=0)


def test_a_model_with_its_own_attention_code_is_refused():
    model = next(pair("bloom", {"vocab_size": 50, "hidden_size": 64, "n_layer": 1, "n_head": 2}))
    with pytest.raises(PolyportError, match="own attention code"):
        model(**padded("none"))


def test_what_it_cannot_do_is_refused():
    model, tokens = next(pair("llama", TEXT)), padded("none")["input_ids"][:1]
    with pytest.raises(PolyportError, match="no gradient"):
        model(tokens).logits.sum().backward()
    two_documents = torch.block_diag(torch.ones(6, 6), torch.ones(6, 6)).tril()
    open_prefix = torch.ones(12, 12).tril() + torch.block_diag(torch.ones(4, 4), torch.zeros(8, 8))
    for mask in (two_documents, open_prefix):
        with pytest.raises(PolyportError, match="only padding, causal and sliding-window"):
            model(tokens, attention_mask=mask.bool()[None, None].to(DEVICE))
    model.config.polyport_backend = "nonesuch"
    with pytest.raises(PolyportError, match="unknown backend"):
        model(tokens)
