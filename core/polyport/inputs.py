"""The dicts that a prompt may be, under vLLM's names."""

from typing import Any, Required, TypedDict


class _Extras(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    cache_salt: str


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras, total=False):
    prompt_token_ids: Required[list[int]]
    prompt: str
