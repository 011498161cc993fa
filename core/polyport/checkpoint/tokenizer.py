"""Loading a tokenizer."""

from typing import Any

import transformers  # looking `AutoTokenizer` up can take seconds, so it waits until there is a tokenizer

from polyport.checkpoint.files import TOKENIZER_FILES, ModelFiles, reporting


def read_tokenizer(files: ModelFiles, config: Any = None) -> Any:
    """None if there is none: the model then takes and gives only token ids."""
    if not any(map(files.has, TOKENIZER_FILES)):
        return None
    with reporting(f"cannot load the tokenizer of {files.name}"):
        return transformers.AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=False)
