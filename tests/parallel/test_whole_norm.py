"""A q/k norm over all heads, when the heads lie on several ranks. Here each rank is a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from polyport.checkpoint.tensors import StoredTensors
from polyport.parallel.shards import Sharder
from polyport.registry import binding
from polyport.vision.attention import VisionAttention, packed_batch
from polyport.vision.blocks import TowerBlocks
from support.platforms import HostPlatform

WIDTH, DIM, ROWS, EPS = 24, 8, 5, 1e-3


class Threads:
    def __init__(self, ranks):
        self.parts, self.barrier = [], threading.Barrier(ranks, timeout=30)

    def all_reduce(self, x):
        self.parts.append(x)
        self.barrier.wait()
        return sum(self.parts)


def dense(x, stored):
    def project(name, x):
        y = functional.linear(x, stored[f"a.{name}_proj.weight"], stored[f"a.{name}_proj.bias"])
        return functional.rms_norm(y, y.shape[1:], stored[f"a.{name}_norm.weight"], EPS) if name in "qk" else y

    q, k, v = (project(name, x).view(ROWS, -1, DIM).transpose(0, 1) for name in "qkv")
    return project("out", functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1).flatten(1))


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(4, 2, 2), (3, 3, 2), (4, 1, 2), (4, 2, 3)])
def test_even_padded_and_repeated_heads(tmp_path, heads, kv_heads, ranks):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": DIM, "qk_norm": "whole"}
    layers = [VisionAttention(TowerBlocks(torch.float32, WIDTH, EPS), "a", **sizes) for _ in range(ranks)]
    torch.manual_seed(0)
    platform, group, x, stored = HostPlatform(), Threads(ranks), torch.randn(ROWS, WIDTH), {}
    for weight in (weight for step in layers[0].steps for weight in step.weights.values()):
        stored |= {name: torch.randn(rows, *weight.shape[1:]) / 2 for name, rows in weight.sources.items()}
    save_file(stored, tmp_path / "model.safetensors")
    source = StoredTensors([tmp_path / "model.safetensors"], {})
    for rank, layer in enumerate(layers):
        layer.steps = tuple(Sharder(rank, ranks, group).body(layer.steps))
        binding.bind([layer], platform, None)
        for weight in (weight for step in layer.steps for weight in step.weights.values()):
            weight.fill(source.copy(weight.whole or weight, weight.share, torch.empty(weight.shape)))
    with ThreadPoolExecutor(ranks) as threads:
        partial_sums = list(threads.map(lambda layer: layer(packed_batch(platform, [ROWS]), x), layers))
    torch.testing.assert_close(sum(partial_sums), dense(x, stored), atol=1e-4, rtol=1e-4)
