"""Loading a tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from polyport.checkpoint.files import TOKENIZER_FILES, ModelFiles, reporting


def read_tokenizer(files: ModelFiles, config: Any = None) -> Any:
    """None if there is none: the model then takes and gives only token ids."""
    if not any(map(files.has, TOKENIZER_FILES)):
        return None
    with reporting(f"cannot load the tokenizer of {files.name}"):
        return AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=False)
