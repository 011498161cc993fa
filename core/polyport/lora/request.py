"""Where scripts written for vLLM look for this name."""

from polyport.sampling_params import LoRARequest

__all__ = ["LoRARequest"]
