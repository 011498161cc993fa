"""Adapters' own tokenizers. Trainers often save a plain copy, so equal files are loaded once."""

from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from polyport.checkpoint.files import TOKENIZER_FILES, TOKENIZER_SETTINGS, ModelFiles, reporting
from polyport.checkpoint.tokenizer import read_tokenizer
from polyport.errors import AdapterError
from polyport.lora.files import AdapterFiles


class AdapterTokenizers:
    def __init__(self, base: Any, config: Any) -> None:
        self._base, self._config = base, config
        self._loaded: WeakValueDictionary[bytes, Any] = WeakValueDictionary()

    def of(self, files: AdapterFiles) -> Any:
        """The model's, if the adapter has none. One without a chat template takes the model's."""
        if not any(map(files.has, TOKENIZER_FILES)):
            return self._base
        with reporting("cannot read its tokenizer", AdapterError):
            folder = Path(files.folder)
            own = sorted(file for pattern in (*TOKENIZER_FILES, *TOKENIZER_SETTINGS) for file in folder.glob(pattern))
            key = b"".join(sha256(file.name.encode() + file.read_bytes()).digest() for file in own)
            if (tokenizer := self._loaded.get(key)) is None:
                tokenizer = self._loaded[key] = read_tokenizer(ModelFiles(files.folder), self._config)
                tokenizer.chat_template = tokenizer.chat_template or getattr(self._base, "chat_template", None)
        return tokenizer
