"""The towers' attention layer, against the dense formula."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from polyport.errors import OptionError, RequestError
from polyport.ops import Attention, Rope, bind
from polyport.registry import binding
from polyport.registry.discovery import open_platform
from polyport.vision.attention import PaddedBatch, VisionAttention, packed_batch
from polyport.vision.blocks import TowerBlocks
from support.platforms import HostPlatform, triton_platform

WIDTH, HEADS, DIM, EPS = 48, 4, 16, 1e-3
BLOCKS = TowerBlocks(torch.float32, WIDTH, EPS)
AXIAL = BLOCKS.op(
    Rope, heads=HEADS, kv_heads=2, head_dim=DIM, theta=100.0, max_positions=64, sections=(0, 4, 4), restarts=True
)
OPTIONS = {
    "plain": {},
    "fused": {"qkv": "qkv", "out": "proj", "qkv_bias": False, "scale": 0.6},
    "window": {"window": (2, 1)},
    "sinks": {"window": (3, 3), "sinks": True},
    "grouped": {"kv_heads": 1, "qk_norm": "head"},
    "whole norm": {"kv_heads": 2, "qk_norm": "whole"},
    "rope": {"kv_heads": 2, "qk_norm": "head", "rope": AXIAL},
    "masked": {"masked": True, "kv_heads": 2},
    "everything": {"masked": True, "window": (4, 2), "sinks": True, "kv_heads": 2, "qk_norm": "whole", "rope": AXIAL},
}
PLATFORMS = {"cpu": lambda: open_platform("cpu"), "sdpa": HostPlatform, "gpu": triton_platform}


def build(platform, backend=None, **options):
    """The layer, what binding chose, and its weights by their names in a checkpoint."""
    layer, stored = VisionAttention(BLOCKS, "attn", heads=HEADS, head_dim=DIM, **options), {}
    bound = binding.bind([layer], platform, backend)
    generator = torch.Generator(platform.device).manual_seed(0)
    for weight in (weight for step in layer.steps for weight in step.weights.values()):
        weight.fill_randomly(generator)
        parts = weight.dense().cpu().split(list(weight.sources.values()))
        stored |= {name.removeprefix("attn."): part for name, part in zip(weight.sources, parts, strict=True)}
    return layer, bound, stored


def dense(x, stored, positions, mask, kv_heads=HEADS, **options):
    """One image."""

    def project(name, x):
        return functional.linear(x, stored[f"{name}.weight"], stored.get(f"{name}.bias"))

    def prepare(x, name):
        if options.get("qk_norm"):
            gain = stored[f"{name}_norm.weight"]
            x = functional.rms_norm(x.view(len(x), -1, len(gain)), gain.shape, gain, EPS)
            assert (len(gain) == DIM) == (options["qk_norm"] == "head")
        x = x.reshape(len(x), -1, DIM)
        if options.get("rope"):
            angles = (positions[1:].T[:, :, None] * 100.0 ** -(torch.arange(4) / 4)).reshape(len(x), 1, 8)
            turned = torch.complex(x[..., :8], x[..., 8:]) * torch.polar(torch.ones(()), angles)
            x = torch.cat([turned.real, turned.imag], -1)
        return x

    fused = "qkv" in options
    q, k, v = project("qkv", x).chunk(3, 1) if fused else (project(f"{name}_proj", x) for name in "qkv")
    q, k, v = prepare(q, "q"), prepare(k, "k"), v.reshape(len(x), -1, DIM)
    k, v = (each.repeat_interleave(HEADS // kv_heads, 1) for each in (k, v))
    left, right = options.get("window", (len(x), len(x)))
    scores = torch.einsum("ihd,jhd->hij", q, k).double() * options.get("scale", DIM**-0.5)
    weights = scores.exp() * mask.triu(-left).tril(right)
    totals = weights.sum(-1, keepdim=True) + (stored["sinks"].exp()[:, None, None] if "sinks" in options else 1e-300)
    attended = torch.einsum("hij,jhd->ihd", (weights / totals).float(), v)
    return project(options.get("out", "out_proj"), attended.flatten(1))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("where", PLATFORMS)
def test_packed_and_padded_images(where, name):
    platform, options = PLATFORMS[where](), OPTIONS[name]
    layer, _, stored = build(platform, **options)
    torch.manual_seed(0)
    real = np.ones((3, 21), bool)
    real[1, 1:] = real[2, ::3] = False
    x, positions = torch.randn(3, 21, WIDTH), torch.randint(64, (3, 3, 21))
    mask = torch.rand(3, 21, 21) < (0.5 if layer.masked else 2)
    mask[0, 4] = not layer.masked  # a query that sees nothing
    expected = torch.zeros_like(x)
    for index, own in enumerate(real):
        arguments = x[index, own], stored, positions[:, index, own], mask[index, own][:, own]
        expected[index, own] = dense(*arguments, **options)

    x[~real], device = torch.nan, platform.device
    padded = PaddedBatch(platform, real, positions.numpy(), mask.to(device) if layer.masked else None)
    torch.testing.assert_close(layer.batch_first(padded, x.to(device)).cpu(), expected, atol=1e-4, rtol=1e-4)
    if not layer.masked:
        batch = packed_batch(platform, real.sum(1).tolist(), positions.numpy()[:, real])
        torch.testing.assert_close(layer(batch, x[real].to(device)).cpu(), expected[real], atol=1e-4, rtol=1e-4)


def test_images_of_one_size_need_no_positions_or_padding():
    platform = open_platform("cpu")
    layer, _, stored = build(platform)
    x = torch.randn(9, 2, WIDTH).transpose(0, 1)
    expected = torch.stack([dense(image, stored, None, torch.ones(9, 9)) for image in x])
    found = layer.batch_first(PaddedBatch(platform, np.ones((2, 9), bool)), x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "backend", "expected"),
    [({}, None, "cpu"), ({}, "vision.attention=sdpa", "sdpa"), ({"masked": True}, None, "sdpa")],
)
def test_it_is_bound_in_the_vision_role(options, backend, expected):
    _, bound, _ = build(open_platform("cpu"), backend, **options)
    attending = [each.candidate for _, each in bound.choices() if isinstance(each.candidate.run[0], Attention)]
    assert {(each.backend, each.run[0].role) for each in attending} == {(expected, "vision")}


def test_refusals():
    platform, real = HostPlatform(), np.ones((2, 3), bool)
    layer, *_ = build(platform, masked=True)
    mask = torch.ones(2, 3, 3, dtype=torch.bool)
    for problem, call in {
        "only if, the layer is `masked`": lambda: layer.batch_first(PaddedBatch(platform, real), torch.ones(2, 3, 48)),
        "inputs that begin": lambda: layer.batch_first(PaddedBatch(platform, real, mask=mask), torch.ones(3, 2, 48)),
        "at least one real row": lambda: PaddedBatch(platform, ~real),
        "mask must be bool": lambda: PaddedBatch(platform, real, mask=mask.float()),
        "cannot be split": lambda: VisionAttention(BLOCKS, "attn", heads=5),
        "the rope is for": lambda: VisionAttention(BLOCKS, "attn", heads=HEADS, rope=AXIAL),
        "no explicit mask": lambda: bind(layer.ops[-2], device="cpu"),
    }.items():
        with pytest.raises((OptionError, RequestError), match=problem):
            call()
