"""Calling a Paddle operator on torch's tensors, with no copy and no wait on the host."""

from collections.abc import Callable
from typing import Any

import paddle
import torch
from torch import Tensor
from torch.utils import dlpack


def call_shared(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """The operator sees the tensors' own memory, and its result is torch's to keep.

    Bare capsules are exchanged, since `__dlpack__` would order streams once per tensor, and only for NVIDIA's builds.
    """
    # Paddle keeps one deleter per address, so a tensor that it held twice at once would never be freed.
    tensors = {id(each): each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    lent = {key: paddle.from_dlpack(dlpack.to_dlpack(tensor)) for key, tensor in tensors.items()}
    result = operator(
        *(lent.get(id(each), each) for each in args),
        **{name: lent.get(id(each), each) for name, each in kwargs.items()},
    )
    return torch.from_dlpack(paddle.to_dlpack(result))


class Bridge:
    """Orders Paddle's stream with torch's current one, around each call."""

    def __init__(self, platform: Any) -> None:
        self._api, self._device = platform.api(), platform.device
        self._place = paddle.CustomPlace("iluvatar_gpu", platform.index)
        handle = paddle.device.current_stream(self._place).stream_base.raw_stream
        self._paddle_stream = self._api.ExternalStream(handle, platform.index)

    def call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        """The two waits also keep either allocator from reusing memory that the other's stream still reads."""
        torch_stream = self._api.current_stream()
        self._paddle_stream.wait_stream(torch_stream)
        result = call_shared(operator, *args, **kwargs)
        torch_stream.wait_stream(self._paddle_stream)
        return result

    def check(self) -> None:
        """Raise unless a tensor reaches Paddle on its Iluvatar device, and comes back at the same address."""

        def same(tensor: Any) -> Any:
            if not tensor.place.is_custom_place():
                raise RuntimeError(f"a tensor arrives at {tensor.place}, not at {self._place}")
            return tensor

        sample = torch.empty(1, device=self._device)
        if call_shared(same, sample).data_ptr() != sample.data_ptr():
            raise RuntimeError("a tensor is copied")
