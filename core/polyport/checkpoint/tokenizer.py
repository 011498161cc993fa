"""Loading a tokenizer."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers  # looking `AutoTokenizer` up can take seconds, so it waits until there is a tokenizer

from polyport.checkpoint.files import TOKENIZER_FILES, TOKENIZER_SETTINGS, ModelFiles, reporting

_OLD_TEMPLATE_FILE = "chat_template.json"


def read_tokenizer(files: ModelFiles, config: Any = None) -> Any:
    """None if there is none: the model then takes and gives only token ids."""
    if not any(map(files.has, TOKENIZER_FILES)):
        return None
    with reporting(f"cannot load the tokenizer of {files.name}"), _without_marks(files.folder) as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not tokenizer.chat_template and files.has(_OLD_TEMPLATE_FILE):
        tokenizer.chat_template = files.read_json(_OLD_TEMPLATE_FILE).get("chat_template")
    return tokenizer


@contextmanager
def _without_marks(folder: Path) -> Iterator[Path]:
    """transformers refuses a byte order mark in JSON, and would put a template's into every prompt."""
    own = [file for name in ("config.json", *TOKENIZER_FILES, *TOKENIZER_SETTINGS) for file in folder.glob(name)]
    if not any(_is_marked(file) for file in own if file.is_file()):
        yield folder
        return
    with TemporaryDirectory() as passing:
        for file in filter(Path.is_file, own):
            copy = passing / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(file.read_bytes().removeprefix(BOM_UTF8))
        yield Path(passing)


def _is_marked(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(BOM_UTF8)) == BOM_UTF8
