"""What `quantization_config` says about a checkpoint's FP8 weights. Any other kind of quantisation is refused."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from polyport.checkpoint.files import ModelFiles, reporting
from polyport.layers.config import unsupported
from polyport.quantization import FP8, Quantization

_FIELD = "quantization_config"
_ONE_VALUE_A_BYTE = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_PATTERN_SECONDS = 1


class Scheme(NamedTuple):
    """How many rows and columns share a scale. None is all of them."""

    rows: int | None
    columns: int | None
    rounds_inputs: bool
    exponents: bool = False
    """A scale that is stored as a byte is the exponent of a power of two."""

    @property
    def quantization(self) -> Quantization:
        return Quantization(FP8, self.columns, self.rounds_inputs)


class Modules:
    """Those that a config lists: by any run of the parts of their names, by their class, or by a pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        self._patterns = [regex.compile(each[3:]) for each in self._names if each.startswith("re:")]

    def has(self, names: Iterable[str]) -> bool:
        for name in names:
            parts = name.split(".")
            runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
            with reporting(f"a pattern in {_FIELD} takes too long"):
                if any(map(self._names.__contains__, runs)) or any(
                    each.match(name, timeout=_PATTERN_SECONDS) for each in self._patterns
                ):
                    return True
        return False


@dataclass(frozen=True)
class Format:
    """A module is asked about by all its `names`, since checkpoints put different prefixes before them."""

    schemes: Sequence[tuple[Modules, Scheme]] = ()
    ignored: Modules = Modules(())
    cache_scheme: Mapping[str, Any] | None = None

    def schemes_for(self, names: Sequence[str]) -> list[Scheme]:
        """Those that a module may have if it is stored in FP8, the likeliest first."""
        ranked = self.schemes
        if len(ranked) > 1:
            ranked = sorted(ranked, key=lambda each: (not each[0].has(names), not each[0].has(["Linear"])))
        return [scheme for _, scheme in ranked]

    def expected(self, names: Sequence[str], kind: str) -> Scheme | None:
        """Going by the config alone. `kind` is the module's class, which counts for less than its name."""
        if not self.schemes or self.ignored.has([*names, kind]):
            return None
        return next((scheme for own in (names, [kind]) for targets, scheme in self.schemes if targets.has(own)), None)

    def check_cache(self) -> None:
        """Scales that were found for another type would not suit an FP8 cache."""
        _require_fp8("kv_cache_scheme", self.cache_scheme)


def read_format(files: ModelFiles) -> Format:
    data = files.read_json("config.json")
    with reporting(f"{_FIELD} of {files.name} is not valid"):
        if own := (data.get("vision_config") or {}).get(_FIELD):
            raise unsupported(f"vision_config.{_FIELD}", own)
        for part in (data, data.get("text_config") or {}):
            if config := part.get("compression_config"):  # its name in old releases of compressed-tensors
                config = {"quant_method": "compressed-tensors"} | config | (config.get(_FIELD) or {})
            if config := part.get(_FIELD) or config:
                _require("quant_method", config.get("quant_method"), *_READERS)
                return _READERS[config["quant_method"]](config)
    return Format()


def _read_fp8(config: dict[str, Any]) -> Format:
    _require("fmt", config.get("fmt") or "e4m3", "e4m3")
    _require("expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
    _require("scale_fmt", config.get("scale_fmt") or "float", "float", "ue8m0")
    _require("activation_scheme", str(config.get("activation_scheme", "dynamic")).lower(), "dynamic", "static", "none")
    rounds, exponents = str(config.get("activation_scheme", "")).lower() != "none", config.get("scale_fmt") == "ue8m0"
    grids: list[tuple[int | None, int | None]] = [(None, None), (1, None), (128, 128)]  # the last is transformers'
    if block := config.get("weight_block_size"):
        grids = [_block("weight_block_size", block)]
    schemes = [(Modules(["Linear"]), Scheme(*grid, rounds, exponents)) for grid in grids]
    if tables := config.get("modules_to_convert"):
        schemes.append((Modules(tables), Scheme(None, None, rounds)))
    listed = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    return Format(schemes, Modules([*listed, "lm_head", "gate"]))


def _read_compressed_tensors(config: dict[str, Any]) -> Format:
    _require("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    transforms = config.get("transform_config") or {}
    for field, value in {
        "transform_config": transforms.get("config_groups", transforms),
        "moe_sparsity_config": config.get("moe_sparsity_config"),
    }.items():
        if value:
            raise unsupported(f"{_FIELD}.{field}", value)
    schemes = []
    for name, group in (config.get("config_groups") or {}).items():
        for side in ("weights", "input_activations", "output_activations"):
            _require_fp8(f"{name}.{side}", group.get(side))
        if weights := group.get("weights"):
            layout = group.get("format") or config.get("format")
            _require("format", layout, *_ONE_VALUE_A_BYTE)
            scheme = Scheme(*_grid(name, weights), bool(group.get("input_activations")), layout == "mxfp8-quantized")
            schemes.append((Modules(group["targets"]), scheme))
    return Format(schemes, Modules(config.get("ignore") or ()), config.get("kv_cache_scheme"))


_READERS = {"fp8": _read_fp8, "compressed-tensors": _read_compressed_tensors}


def _grid(group: str, weights: dict[str, Any]) -> tuple[int | None, int | None]:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    _require(f"{group}.weights.strategy", strategy, "tensor", "channel", "group", "block")
    _require(f"{group}.weights.actorder", weights.get("actorder") or "weight", "weight", "static")
    if strategy == "block":
        block = weights.get("block_structure")
        return _block("block_structure", list(map(int, block.split("x"))) if isinstance(block, str) else block)
    return _block("group_size", [1, size]) if strategy == "group" else (1 if strategy == "channel" else None, None)


def _block(field: str, sizes: Any) -> tuple[int, int]:
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(each) is int and each > 0 for each in sizes)):
        raise unsupported(f"{_FIELD}.{field}", sizes)
    return sizes[0], sizes[1]


def _require_fp8(field: str, arguments: Mapping[str, Any] | None) -> None:
    if arguments:
        kind = f"{str(arguments.get('type', 'int')).lower()}{arguments.get('num_bits', 8)}"
        _require(field, kind if arguments.get("symmetric", True) else f"asymmetric {kind}", "float8")


def _require(field: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise unsupported(f"{_FIELD}.{field}", value, ", ".join(allowed))
