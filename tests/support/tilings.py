"""Every way in which real models' products are cut up, each on a small product that fits none of its tiles."""

from itertools import product

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.cases import Case
from polyport.ops import Add, GatedActivation, Linear, Norm
from polyport.quantization import CASES
from polyport.registry.kernel import candidates
from polyport_backends.triton import KERNELS
from polyport_backends.triton.product_fusion import LINEAR
from polyport_backends.triton.product_tilings import Tiling

# From 0.6B to 70B: the width, and that of the MLP.
MODELS = ((1024, 3072), (2048, 6144), (2560, 9728), (4096, 14336), (8192, 28672))
ROWS = (1, 7, 16, 17, 64, 128, 512, 4096)
PRODUCTS = [kernel for kernel in KERNELS if kernel.claims[-3:-2] == (LINEAR,)]


def _run(ending, dtype, quantization, depth, width):
    out_features = 2 * width if ending == "gated" else width
    linear = Linear(
        dtype=dtype, in_features=depth, out_features=out_features, quantization=quantization,
        float32_output=ending == "logits",
    )  # fmt: skip
    if ending == "added":
        return linear, Add(dtype=dtype, width=width)
    norm = Norm(dtype=dtype, width=depth, eps=1e-6)
    return (norm, linear, GatedActivation(dtype=dtype, width=width)) if ending == "gated" else (norm, linear)


def _longest(kernel, run):
    found = [*candidates("triton", kernel, run)] or [*candidates("triton", kernel, run[1:])]
    return found[-1] if found else None


def _chosen_tiling(candidate, platform, rows):
    chosen = candidate.kernel(candidate.ops, platform).product
    chosen = chosen(max(1 << (rows - 1).bit_length(), 8)) if callable(chosen) else chosen
    return Tiling(**{name: getattr(chosen, name) for name in Tiling.__dataclass_fields__})


def _always(kernel, tiling):
    return type(kernel.__name__, (kernel,), {"fused": lambda self, _: kernel.fused(self, tiling), "tiling": tiling})


def tiling_cases(platform, dtypes):
    """The kernel of each case has a `tiling`."""
    seen = set()
    for dtype, quantization, (width, inner), rows in product(dtypes, (None, *CASES), MODELS, ROWS):
        for ending, *sizes in (("gated", width, inner), ("added", inner, width), ("logits", width, 151936)):
            run = _run(ending, dtype, quantization, *sizes)
            offered = (_longest(kernel, run) for kernel in PRODUCTS if rows in kernel.rows)
            real = next((each for each in offered if each and not each.objections(platform)), None)
            if real is None:
                continue
            tiling = _chosen_tiling(real, platform, rows)
            # In square tiles: a whole band, and then one row of another.
            own_rows = 8 * tiling.height + 1 if tiling.height else rows
            key = real.kernel, tiling, dtype, quantization, own_rows > 8, ending if tiling.tile_rows > 128 else None
            if key not in seen:
                seen.add(key)
                # Errors from rounding the inputs even out only over a wide row.
                rounds = tiling.height and quantization and quantization.rounds_inputs
                sizes = max(tiling.tile_depth, 128) + 48, (256 if rounds else tiling.tile_rows) + 5
                small = _run(ending, dtype, quantization, *sizes)
                small = small[1:] if tiling.height and ending != "added" else small  # its norm is a kernel apart
                yield Case(_longest(_always(real.kernel, tiling), small), [Extent(RowKind.FRESH, own_rows, own_rows)])
