"""The rope reference against transformers."""

from types import SimpleNamespace

import pytest
import torch
from transformers import GPTNeoXConfig, LlamaConfig, Qwen2VLTextConfig, Qwen3VLTextConfig
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from polyport.layers.config import read_rope
from polyport.ops import Rope
from standins.common import rotate

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 131072}
POSITIONS = torch.tensor([0, 1, 1000, 30000])
THREE_AXES = torch.tensor([[5, 5, 5, 5], [5, 5, 6, 9], [5, 8, 5, 7]])


def random_heads(dim=64):
    return torch.randn(4, 2, dim, generator=torch.Generator().manual_seed(0))


def ours(x, positions, **spec):
    sizes = {"heads": 2, "kv_heads": 2, "head_dim": x.shape[2], "theta": 1e4, "max_positions": 131072}
    return Rope(dtype=torch.float32, **sizes | spec).reference(SimpleNamespace(positions=positions), None, x, x, x)[0]


def theirs(module, embedding, x, positions):
    cos, sin = embedding(x, positions[..., None, :])
    return module.apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)[0][0]


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"type": "linear", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "yarn", "factor": 16.0, "truncate": False, "beta_fast": 16.0, "attention_factor": 0.9},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.7},
    ],
    ids=str,
)
def test_scalings(scaling):
    original = {"original_max_position_embeddings": 8192} if scaling.get("rope_type") in ("llama3", "yarn") else {}
    config, x = LlamaConfig(**SIZES, rope_theta=5e5, rope_scaling=scaling | original), random_heads()
    expected = theirs(llama, llama.LlamaRotaryEmbedding(config), x, POSITIONS)
    # One rounding of a frequency moves the angle at position 30,000 by about 1e-3.
    torch.testing.assert_close(ours(x, POSITIONS, **read_rope(config)), expected, atol=2e-3, rtol=0)


def test_partial_rotation_leaves_the_other_channels():
    config, x = GPTNeoXConfig(hidden_size=32, num_attention_heads=2, rotary_pct=0.25), random_heads(16)
    actual = ours(x, POSITIONS, rotary_dim=4)
    torch.testing.assert_close(
        actual, theirs(neox, neox.GPTNeoXRotaryEmbedding(config), x, POSITIONS), atol=1e-4, rtol=0
    )
    assert torch.equal(actual[..., 4:], x[..., 4:])


def test_interleaved_pairs_are_complex_numbers():
    x, positions = random_heads(), torch.tensor([0, 1, 7, 100])
    angles = positions[:, None] * 1e4 ** -(torch.arange(32).double() / 32)
    expected = rotate(x, angles.cos(), angles.sin(), interleaved=True)
    torch.testing.assert_close(ours(x, positions, interleaved=True), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_all_three_axes_take_effect(interleaved):
    x, sections = random_heads(), (12, 10, 10)
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    if interleaved:
        embedding = qwen3_vl.Qwen3VLTextRotaryEmbedding(
            Qwen3VLTextConfig(**SIZES, head_dim=64, rope_parameters=parameters)
        )
    else:
        embedding = qwen2_vl.Qwen2VLRotaryEmbedding(Qwen2VLTextConfig(**SIZES, rope_parameters=parameters))
    cos, sin = embedding(x, THREE_AXES[:, None, :])
    if cos.ndim == 4:  # older versions choose among the axes when they apply it
        expected = qwen2_vl.apply_multimodal_rotary_pos_emb(x[None], x[None], cos, sin, list(sections), 2)[0][0]
    else:
        expected = llama.apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)[0][0]
    actual = ours(x, THREE_AXES, sections=sections, interleaved_sections=interleaved)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
