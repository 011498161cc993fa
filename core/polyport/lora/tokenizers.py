"""Adapters' own tokenizers. Trainers often save a plain copy, so equal files are loaded once."""

from copy import copy
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from polyport.checkpoint.files import TOKENIZER_FILES, TOKENIZER_SETTINGS, ModelFiles, reporting
from polyport.checkpoint.tokenizer import read_tokenizer
from polyport.errors import AdapterError
from polyport.lora.files import AdapterFiles
from polyport.vision.reader import processor_template


class AdapterTokenizers:
    def __init__(self, base: Any, config: Any) -> None:
        self._base, self._config = base, config
        self._loaded: WeakValueDictionary[bytes, Any] = WeakValueDictionary()

    def of(self, files: AdapterFiles) -> Any:
        """The model's vocabulary and chat template stand in for whichever the adapter lacks."""
        with reporting("cannot read its tokenizer", AdapterError):
            saved, folder = ModelFiles(files.folder), Path(files.folder)
            template, has_vocabulary = _saved_template(saved), any(map(files.has, TOKENIZER_FILES))
            if not has_vocabulary and (template is None or self._base is None):
                return self._base
            own = sorted(file for pattern in (*TOKENIZER_FILES, *TOKENIZER_SETTINGS) for file in folder.glob(pattern))
            key = b"".join(sha256(file.name.encode() + file.read_bytes()).digest() for file in own)
            if (tokenizer := self._loaded.get(key)) is None:
                tokenizer = read_tokenizer(saved, self._config) if has_vocabulary else copy(self._base)
                tokenizer.chat_template = template or getattr(self._base, "chat_template", None)
                self._loaded[key] = tokenizer
        return tokenizer


def _saved_template(files: ModelFiles) -> str | dict[str, str] | None:
    """One, or several by name. transformers reads them only together with a vocabulary."""
    paths = {file.stem: file for file in files.folder.glob("additional_chat_templates/*.jinja")}
    if files.has("chat_template.jinja"):
        paths["default"] = files.folder / "chat_template.jinja"
    if named := {name: file.read_text("utf-8-sig") for name, file in paths.items()}:
        return named["default"] if named.keys() == {"default"} else named
    settings = files.read_json("tokenizer_config.json") if files.has("tokenizer_config.json") else {}
    template = processor_template(files) or settings.get("chat_template")
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
