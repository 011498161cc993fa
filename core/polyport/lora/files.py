"""An adapter's folder: finding it, checking its config, and reading its tensors."""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor

from polyport.checkpoint.files import PROCESSOR_FILES, TOKENIZER_FILES, TOKENIZER_SETTINGS, ModelFiles, reporting
from polyport.errors import AdapterError
from polyport.fields import number

CONFIG, NEW_EMBEDDINGS = "adapter_config.json", "new_embeddings.safetensors"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_READ = (CONFIG, *_WEIGHTS, NEW_EMBEDDINGS, *TOKENIZER_FILES, *TOKENIZER_SETTINGS, *PROCESSOR_FILES)
"""Patterns. Other files, such as a trainer's log, may change freely."""
_HONOURED = {
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "modules_to_save",
    "trainable_token_indices",
}
# These concern only training, or show in the tensors themselves.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_bias",
    "lora_dropout", "megatron_config", "megatron_core", "merge_weights", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "target_modules", "task_type", "use_dora",
}  # fmt: skip
# Other ways to initialise change the base model's weights.
_CHOICES = {"peft_type": ("lora",), "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal")}
_ALPHA = number(-1e30, 1e30)


class AdapterFiles(NamedTuple):
    """Plain data, which differs once any file that we read has been written again."""

    folder: str
    stamps: tuple[tuple[str, int, int, int], ...]

    @classmethod
    def find(cls, path: str) -> "AdapterFiles":
        with reporting(f"cannot find the adapter {path!r:.200}", AdapterError):
            folder = Path(path).expanduser()
            folder = folder.resolve() if folder.is_dir() else _download(path)
            files = sorted(each for pattern in _READ for each in folder.glob(pattern) if each.is_file())
            states = ((each.relative_to(folder).as_posix(), each.stat()) for each in files)
            stamps = tuple((name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in states)
        found = cls(str(folder), stamps)
        if not (found.has(CONFIG) and any(map(found.has, _WEIGHTS))):
            raise AdapterError(f"{path} is no PEFT adapter: it needs {CONFIG} and {' or '.join(_WEIGHTS)}")
        return found

    def has(self, file: str) -> bool:
        return any(name == file for name, *_ in self.stamps)

    def config(self) -> "PeftConfig":
        with reporting(f"{CONFIG} is not valid", AdapterError):
            return PeftConfig(ModelFiles(self.folder).read_json(CONFIG))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Without reading any values."""
        shapes: dict[str, tuple[int, ...]] = {}
        for file in self._weight_files():
            with reporting(f"{file.name} is damaged", AdapterError):
                if file.suffix == ".bin":
                    shapes |= {name: tuple(each.shape) for name, each in _unpickle(file, "meta").items()}
                    continue
                with safe_open(file, "pt") as opened:
                    shapes |= {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
        return shapes

    def tensors(self) -> dict[str, Tensor]:
        """Not mapped: a trainer may write the file again at any time."""
        tensors: dict[str, Tensor] = {}
        for file in self._weight_files():
            with reporting(f"{file.name} is damaged", AdapterError):
                tensors |= _unpickle(file, "cpu") if file.suffix == ".bin" else load(file.read_bytes())
        for name, tensor in tensors.items():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                raise AdapterError(f"{name:.200} is not a tensor of floats")
        return tensors

    def _weight_files(self) -> list[Path]:
        return [
            Path(self.folder, name) for name in (next(filter(self.has, _WEIGHTS)), NEW_EMBEDDINGS) if self.has(name)
        ]


def _unpickle(file: Path, device: str) -> dict[str, Tensor]:
    return dict(torch.load(file, map_location=device, weights_only=True))


@lru_cache(maxsize=4096)
def _download(name: str) -> Path:
    """Once for each process, so that no later request waits on the hub."""
    files = ModelFiles(name, extra=(CONFIG, _WEIGHTS[0], NEW_EMBEDDINGS))
    return files.folder if files.has(_WEIGHTS[0]) else ModelFiles(name, extra=(CONFIG, _WEIGHTS[1])).folder


def _is_supported(name: str, value: Any) -> bool:
    if name in _CHOICES:
        return (value.lower() if isinstance(value, str) else value) in _CHOICES[name]
    return not value or name in _HONOURED | _HARMLESS or name.startswith("unsloth_")


class PeftConfig:
    """Any setting that is switched on and that we do not know is refused."""

    def __init__(self, data: dict[str, Any]) -> None:
        for name, value in data.items():
            if not _is_supported(name, value):
                raise AdapterError(f"{CONFIG} has {name:.80}={value!r:.200}, which is not supported")
        self._data: dict[str, Any] = {"r": 8, "lora_alpha": 8} | {
            name: value for name, value in data.items() if value is not None
        }
        self.honoured = [(name, self._data.get(name)) for name in sorted(_HONOURED)]
        self._patterns = {
            name: [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in self._data.get(name, {}).items()]
            for name in ("rank_pattern", "alpha_pattern")
        }

    def scaling(self, module: str, rank: int) -> float:
        stated, alpha = self._setting(module, "rank_pattern", "r"), self._setting(module, "alpha_pattern", "lora_alpha")
        if stated != rank:
            raise AdapterError(f"{module} has rank {rank}, and {CONFIG} says {stated!r:.40}")
        if not _ALPHA.accepts(alpha):
            raise AdapterError(f"lora_alpha must be a number, not {alpha!r:.40}")
        return alpha / (math.sqrt(rank) if self._data.get("use_rslora") else rank)

    def saves_copy_of(self, module: str) -> bool:
        """PEFT then trained a copy of its weight, which nothing is tied to."""
        return any(module.endswith(str(name)) for name in self._data.get("modules_to_save", ()))

    def trained_tokens(self, module: str) -> list[int] | None:
        listed = self._data.get("trainable_token_indices")
        if isinstance(listed, dict):
            return next((ids for name, ids in listed.items() if module.endswith(name)), None)
        return listed

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        return next((value for key, value in self._patterns[patterns] if key.match(module)), self._data[default])
