"""Polyport: write a model once, and run it on the best kernels that the machine proves it can run."""

from typing import TYPE_CHECKING, Any

from polyport.errors import PolyportError
from polyport.inputs import TextPrompt, TokensPrompt
from polyport.quick_start import collector_paused
from polyport.results import CompletionOutput, Logprob, RequestOutput
from polyport.sampling_params import LoRARequest, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from polyport.async_llm import AsyncLLM
    from polyport.llm import LLM

__version__ = "0.4.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "PolyportError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `polyport --help` should not pay.
    if name == "LLM":
        with collector_paused():
            from polyport.llm import LLM

        return LLM
    if name == "AsyncLLM":
        with collector_paused():
            from polyport.async_llm import AsyncLLM

        return AsyncLLM
    raise AttributeError(f"module 'polyport' has no attribute {name!r}")
