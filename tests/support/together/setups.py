"""What is fixed when an engine starts, drawn from a number."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import pytest

from polyport import LLM
from polyport.engine import startup
from polyport.engine.capacity import fit_capacity
from polyport.kv_cache import CacheFormat
from polyport.options import dtype_name
from polyport.parallel import start
from polyport.platform import Platform
from polyport.registry.discovery import open_platform
from polyport_platforms.accelerator import Accelerator
from standins import amx, ascend, iluvatar, musa, nvidia, rocm, xpu
from support import workers
from support.emulation import references_as_launches
from support.platforms import HAS_GPU, InterpretedPlatform
from support.together.dense import FAMILIES, WIDE_FAMILIES, has_draft_heads

EMULATED = {
    f"{vendor.DEVICE} {chip}": (vendor.DEVICE, enter)
    for vendor in (ascend, nvidia, rocm, xpu, musa, iluvatar)
    for chip, enter in vendor.SETUPS.items()
}
_FIRST_CHIPS = ["npu A2", "cuda sm90", "rocm gfx942", "xpu Intel GPU", "musa MP31", "iluvatar CoreX", "npu 310P"]
_VENDORS = [*_FIRST_CHIPS, *(name for name in EMULATED if name not in _FIRST_CHIPS)]
_SLOW_TO_START = ["parallel", "interpreted", "parallel", "amx", "parallel", "reference", "parallel"]
PLACES = [place for vendor in _VENDORS for place in ("cpu", vendor)] + _SLOW_TO_START
"""Engines take these and the families in turn, so that a few already meet many."""
_SHIFT = {"ulysses_sequence_parallel_size": 2, "enable_shift_parallel": True, "shift_parallel_threshold": 6}
_LAYOUTS = [
    {"tensor_parallel_size": 2},
    {"tensor_parallel_size": 2, "enable_sequence_parallel": True, "mm_encoder_tp_mode": "data"},
    {"ulysses_sequence_parallel_size": 2},
    _SHIFT,
    {"pipeline_parallel_size": 2},
    {"pipeline_parallel_size": 2, **_SHIFT},
    {"data_parallel_size": 2},
]
_SALT = 309408
"""Chosen so that the first few engines have every feature between them, mostly in float32."""
_ON_A_CHIP = ["llama-128", "qwen3.5-moe-128", "swiftkv-grouped-128", "vision-qwen3.5-128", "qwen2-128"]
"""Few shapes, each with one 16-bit type, since each is compiled."""


@dataclass(frozen=True)
class Setup:
    place: str
    family: str
    options: dict
    half: int | None
    """Which of the platform's 16-bit types, or None for float32."""
    page_size: int | None
    """What the platform prefers. A kernel may still need another."""
    layout: str
    pool: float
    """In contexts of the greatest length."""
    spare_states: int
    records_prompts: bool
    is_long: bool
    """Prefixes are long enough for kernels that read a shared one only once."""

    @property
    def is_parallel(self):
        return self.place == "parallel"


def draw_setup(number, device):
    draw = random.Random(f"{_SALT} setup {number}")
    lap, turn = divmod(number, len(PLACES))
    place = PLACES[turn] if device == "cpu" else device
    families = WIDE_FAMILIES if place in EMULATED else FAMILIES if device == "cpu" else _ON_A_CHIP
    family = random.Random(f"{_SALT} lap {lap}").sample(families, len(families))[turn % len(families)]
    is_slow = place in EMULATED or place in ("interpreted", "parallel")
    options = {
        "max_num_batched_tokens": draw.choice([23, 50, 64, 100, 300] if is_slow else [3, 7, 16, 23, 50, 100, 300]),
        "max_num_seqs": draw.choice([2, 3, 4, 6, 12]),
        "enable_prefix_caching": draw.random() < 0.8,
        "enforce_eager": draw.random() < 0.25,
    }
    if method := draw.choice([None, "ngram", *["mtp"] * 2 * has_draft_heads(family)]):
        lookup = {"prompt_lookup_min": 1} if method == "ngram" else {}
        options["speculative_config"] = {"method": method, "num_speculative_tokens": draw.choice([1, 3, 5]), **lookup}
    if draw.random() < 0.5:
        options |= {"enable_lora": True, "max_loras": draw.randint(1, 3), "max_cpu_loras": draw.choice([None, 3])}
    if place.startswith("cuda sm"):
        libraries = ["flashinfer", "fa3" if place != "cuda sm100" else "fa4", "fa4" if place != "cuda sm80" else "fa3"]
        options["backend"] = draw.choice([None, *(f"decoder.attention={name}" for name in libraries)])
    if place == "reference":
        options["backend"] = draw.choice(["reference", "attention=sdpa"])
    if place == "parallel":
        # Three heads cannot be halved, and SwiftKV's one early layer makes one stage.
        layouts = _LAYOUTS[4::2] if "biased" in family else _LAYOUTS
        options |= draw.choice([each for each in layouts if "swiftkv" not in family or "pipeline" not in str(each)])
    if draw.random() < (0.1 if is_slow else 0.2):
        options["quantization"] = draw.choice(["fp8", "int8"] if device == "cpu" else ["fp8"])
    if draw.random() < 0.15 and (not place.startswith("npu") or place == "npu A5"):
        refused = (place, options.get("backend")) == ("cuda sm80", "decoder.attention=fa3")  # its FP8 needs Hopper
        options["kv_cache_dtype"] = "auto" if refused else "fp8"
    is_half = place in EMULATED or place == "amx" or draw.random() < 0.25
    if device != "cpu":  # its 8-bit kernels are for these
        is_half |= "quantization" in options or "kv_cache_dtype" in options
    sizes = [None, None, 16, 32, 64, 128] if device == "cpu" else [None, None, None, 64]
    return Setup(
        place,
        family,
        options,
        half=draw.choice([0, 1] if device == "cpu" else [int("qwen3.5" in family)]) * (place != "amx")
        if is_half
        else None,
        page_size=None if place == "parallel" else draw.choice(sizes),
        layout=draw.choice(["NHD", "HND"]) if device == "cpu" else "HND",
        pool=draw.choice([1, 1, 1.3, 2, 4]),
        spare_states=draw.choice([1, 2, 5, 99]),
        records_prompts=draw.random() < 0.7,
        is_long=not is_slow and options["max_num_batched_tokens"] > 16 and draw.random() < 0.4,
    )


@contextmanager
def running(setup, folder, verdicts):
    """The engine, on its platform. Stand-ins' verdicts are kept under `verdicts`, so that each is probed once."""
    with ExitStack() as stack:
        name, options = "cpu" if setup.place in PLACES else setup.place, dict(setup.options)
        if setup.place in EMULATED or setup.place == "amx":
            name, enter = EMULATED.get(setup.place, (amx.DEVICE, amx.emulated))
            stack.enter_context(enter())
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if setup.place in EMULATED:
            patch.setenv("POLYPORT_CACHE_DIR", str(verdicts / setup.place))
            patch.setattr("polyport.vision.patch_tower._REPLAY_ROWS", (256,))  # larger ones take long to emulate
            patch.setattr(Accelerator, "host_buffer", Platform.host_buffer)  # adapters' threads are not emulated
            if setup.records_prompts:
                stack.enter_context(references_as_launches())
        platform = InterpretedPlatform() if setup.place == "interpreted" and not HAS_GPU else open_platform(name)
        platform.least_shared_saving = 1
        if setup.page_size:
            platform.cache_format = CacheFormat(setup.layout, setup.page_size)
        halves = [each for each in platform.dtypes if each.itemsize == 2]
        options["dtype"] = "float32" if setup.half is None else dtype_name(halves[setup.half % len(halves)])
        patch.setattr(startup, "fit_capacity", lambda *arguments: _tightened(fit_capacity(*arguments), setup))
        patch.setattr(start, "LocalLauncher", workers.ReusingLauncher)
        options |= {"device": name if setup.is_parallel else platform, "kv_cache_memory_bytes": 2**25}
        yield stack.enter_context(LLM(folder, **options))


def _tightened(capacity, setup):
    """No option sets these in pages and slots, whose sizes only binding decides."""
    max_len = min(capacity.max_len, 464 if setup.is_long else max(2 * capacity.page_size + 48, 176))
    pages = min(capacity.pages, int(setup.pool * -(-max_len // capacity.page_size)))
    states = min(capacity.states, capacity.sequences + setup.spare_states)
    return replace(capacity, max_len=max_len, pages=pages, states=states)
