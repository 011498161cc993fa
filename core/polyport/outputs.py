"""Where scripts written for vLLM look for these names."""

from polyport.results import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
