"""A model's files, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from tqdm.auto import tqdm

from polyport.errors import CheckpointError, PolyportError

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
TOKENIZER_SETTINGS = (
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (
    *("config.json", "generation_config.json", WEIGHT_INDEX),
    *(*TOKENIZER_FILES, *TOKENIZER_SETTINGS, *PROCESSOR_FILES),
)


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class ModelFiles:
    """The small files and any `extra` ones arrive at once, and the weights only when they are asked for."""

    def __init__(self, name: str, revision: str | None = None, extra: tuple[str, ...] = ()) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.on_hub:
            with reporting(f"{name!r} is not a folder, and could not be fetched from the hub"):
                wanted = [*_SMALL_FILES, *extra]
                found = snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=_Silent)
            self.folder = Path(found)
        elif revision is not None:
            raise CheckpointError(f"{name!r} is a folder, so it has no revision {revision!r}")

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        with reporting(f"cannot read {file} of {self.name}"):
            data = json.loads((self.folder / file).read_bytes())
        if not isinstance(data, dict):
            raise CheckpointError(f"{file} of {self.name} must hold a JSON object")
        return data

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if self.has(WEIGHT_INDEX) and not self.has(WEIGHTS):
            with reporting(f"{WEIGHT_INDEX} of {self.name} has no usable weight_map"):
                names = sorted(set(self.read_json(WEIGHT_INDEX)["weight_map"].values()))
        for name in (name for name in names if not self.has(name)):
            problem = f"{self.name} has no {name} (weights must be in safetensors format)"
            if not self.on_hub:
                raise CheckpointError(problem)
            with reporting(f"could not download {name} of {self.name}"):
                # A snapshot's folder is named after its commit, so the weights match the config.
                hf_hub_download(self.name, name, revision=self.folder.name)
        return [self.folder / name for name in names]


@contextmanager
def reporting(problem: str, kind: type[PolyportError] = CheckpointError) -> Iterator[None]:
    """The libraries that read checkpoints raise errors of every kind."""
    try:
        yield
    except kind:
        raise
    except CheckpointError as error:
        raise kind(str(error)) from error
    except Exception as error:
        raise kind(f"{problem}: {type(error).__name__}: {error}") from error
