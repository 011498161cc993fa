"""Every backend faces the same cases against the reference.

A GPU runs them all, or with `--cases cover` a set that shows each kernel every feature. Here that set is the default.
"""

from copy import copy
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch

from polyport.batch import RowKind, SharedPrefixes
from polyport.conformance.batches import PADDING, SHARING, Extent, example_extents
from polyport.conformance.cases import Case, accepted_cases
from polyport.conformance.trial import make_scene, run_references, trial, worst_row_error
from polyport.ops import Add, CacheWrite, Experts, Linear, PagedAttention, Rope
from polyport.options import dtype_name
from polyport.quantization import FP8, SCHEMES, Quantization
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import candidates, line_up
from polyport_backends.triton import DecodeAttention, EightBitProduct, LibraryProduct, VectorProduct
from support.covering import cover, covering_cases
from support.platforms import HAS_GPU, chip_like, triton_platform
from support.tilings import tiling_cases

CPU, GPU = open_platform("cpu"), triton_platform("register_operands")
NEWEST = GPU if HAS_GPU else chip_like("sm90")
"""Unlike the plain interpreted platform, it has FP8 arithmetic and copies whole tiles."""


def with_processors(platform, count):
    platform = copy(platform)
    platform.parallelism = count
    return platform


def ragged_scales(dtype):
    """Blocks of scales that are shorter and longer than a tile, where the last is cut short."""
    for block, depth in ((64, 1040), (256, 272), (256, 48)):
        yield Linear(dtype=dtype, in_features=depth, out_features=37, quantization=Quantization(FP8, block, False))
    yield Experts(dtype=dtype, width=272, inner=80, experts=4, top_k=3, quantization=Quantization(FP8, 64, False))


def with_fewer_rows(case):
    """The interpreter's time goes by programs, and these kernels have their own for every row."""
    most = {"FewExperts": 2, "PrepareHeads": 20, "Sampler": 20, "Normalise": 20}.get(case.candidate.kernel.__name__)
    if most and sum(extent.rows for extent in case.extents) > most:
        return case._replace(extents=example_extents(case.candidate.kernel.kinds, range(1, most + 1)))
    return case


def conformance_cases(everything):
    for where, platform in {"cpu": CPU, "gpu": GPU}.items():
        for backend, kernels in find_backends(platform).kernels.items():
            if backend == "sdpa" and where == "gpu" and not HAS_GPU:
                continue
            cases = [
                case
                for dtype in platform.dtypes
                for case in accepted_cases(backend, kernels, platform, dtype, ragged_scales(dtype))
            ]
            # On a GPU each type takes paths of its own. Elsewhere float32, with its tight tolerance, shows most.
            dtypes = [platform.dtypes] * 2 if platform.is_accelerator else ([torch.float32], platform.dtypes[:1])
            for case in cases if everything else covering_cases(cases, *dtypes):
                yield where, platform, case if everything or where == "cpu" or HAS_GPU else with_fewer_rows(case)


def product_tilings(everything):
    """On three processors, so that each takes several tiles."""

    def traits(case):
        kernel, linear = case.candidate.kernel, next(op for op in case.candidate.run if isinstance(op, Linear))
        tiling, scheme = kernel.tiling, linear.quantization
        shape = tiling if HAS_GPU else (tiling.height, tiling.tile_rows, tiling.slices, tiling.is_copied)
        options = [(shape, linear.dtype.itemsize), scheme, tuple(map(type, case.candidate.run))]
        return [(kernel.__name__, each) for each in options + [(linear.dtype, scheme)] * HAS_GPU]

    cases = list(tiling_cases(NEWEST, NEWEST.dtypes))
    return [
        ("gpu-tilings", with_processors(NEWEST, 3), case) for case in (cases if everything else cover(cases, traits))
    ]


def attention_tilings():
    """Each load has its own, and so have shared prefixes: here with several teams and pieces, and with none."""
    crowd = [Extent(RowKind.DECODE, 1, 257 + index, 256) for index in range(70 if HAS_GPU else 11)]
    decodes = example_extents(RowKind.DECODE, range(1, 7))
    batches = [*((decodes, count) for count in (1, 2, 4, 16, 64)), ([*crowd, PADDING, *SHARING[:2]], 16)]
    for dtype, cache_dtype in product(GPU.dtypes[:1], (None, FP8)):
        heads = {"dtype": dtype, "heads": 6 if HAS_GPU else 26, "kv_heads": 2, "head_dim": 128 if HAS_GPU else 32}
        pages = heads | {"layout": "HND", "cache_dtype": cache_dtype}
        run = Rope(**heads, theta=1e4, max_positions=8192), CacheWrite(**pages), PagedAttention(**pages, scale=0.1)
        for extents, count in batches if HAS_GPU else batches[not cache_dtype :: 2]:
            yield "gpu-tilings", with_processors(NEWEST, count), Case(longest(DecodeAttention, run), extents)


@cache
def chosen_cases(everything):
    cases = [*conformance_cases(everything), *product_tilings(everything), *attention_tilings()]
    return [
        pytest.param(platform, case, id=f"{where}-{case.candidate.name}-{dtype_name(case.candidate.run[0].dtype)}-{at}")
        for at, (where, platform, case) in enumerate(cases)
    ]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        choice = metafunc.config.getoption("--cases") or ("all" if HAS_GPU else "cover")
        metafunc.parametrize(("platform", "case"), chosen_cases(choice == "all"))


def test_kernel_agrees_with_the_reference(platform, case):
    with torch.inference_mode(), platform.active():
        assert trial(case.candidate, platform, case.extents) is None, case


def longest(kernel, run):
    return [*candidates("triton", kernel, run)][-1]


def run_kernel(candidate, scene):
    kernel = candidate.kernel(candidate.ops, NEWEST if candidate.kernel is EightBitProduct else GPU)
    GPU.fence().synchronize()
    return kernel.run(kernel.plan(scene.batch), line_up(candidate.ops, scene.steps), *scene.inputs)[0]


@pytest.mark.parametrize("kernel", [VectorProduct, LibraryProduct])
def test_triton_products_whose_residual_is_their_input(kernel):
    run = Linear(dtype=torch.float32, in_features=64, out_features=64), Add(dtype=torch.float32, width=64)
    candidate = longest(kernel, run)
    scene = make_scene(candidate, GPU, [Extent(RowKind.FRESH, 1, 1)])
    scene.inputs[0] = scene.inputs[1]
    [expected] = run_references(run, scene)
    assert worst_row_error(run_kernel(candidate, scene), expected) < 1e-4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_triton_rounding_of_inputs_hides_no_overflow(bad):
    linear = Linear(dtype=torch.float16, in_features=64, out_features=64, quantization=SCHEMES["fp8"])
    candidate = longest(EightBitProduct, (linear,))
    scene = make_scene(candidate, GPU, [Extent(RowKind.FRESH, 20, 20)])
    scene.inputs[0][3, 5] = bad
    assert run_kernel(candidate, scene).isfinite().all(1).tolist() == [row != 3 for row in range(20)]


@pytest.mark.parametrize("sequences", [1, 4])
def test_triton_attention_with_a_hint_of_only_empty_groups(sequences):
    run = (PagedAttention(dtype=torch.float32, heads=4, kv_heads=2, head_dim=32, scale=0.2),)
    candidate = longest(DecodeAttention, run)
    scene = make_scene(candidate, GPU, [Extent(RowKind.DECODE, 1, 40)] * sequences)
    hint = (torch.tensor(each, device=GPU.device) for each in SharedPrefixes.arrays([], sequences))
    scene.batch = replace(scene.batch, shared=SharedPrefixes(*hint))
    assert worst_row_error(run_kernel(candidate, scene), run_references(run, scene)[0]) < 1e-4


def test_triton_scratch_for_shared_prefixes_is_a_few_results_for_each_sequence():
    run = (PagedAttention(dtype=torch.float16, heads=2, kv_heads=2, head_dim=16, scale=0.2),)
    candidate = longest(DecodeAttention, run)
    batch = make_scene(candidate, GPU, [Extent(RowKind.DECODE, 1, 129, 128)] * 64).batch
    assert len(DecodeAttention(candidate.ops, with_processors(GPU, 2)).plan(batch).results[0]) < 4 * 64
