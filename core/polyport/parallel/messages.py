"""Plain data between ranks, as MessagePack over a group on the host. Nothing is unpickled."""

from collections import deque
from numbers import Integral, Real
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from polyport.group import Group

_FRAME = 4096
"""Most messages fit in one, with their length."""
_HEADER = 8


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgspec.msgpack.Ext(0, msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes())))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value.item() if isinstance(value, np.generic) else dict(value)


def _array(_code: int, data: memoryview) -> np.ndarray:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return np.frombuffer(bytearray(values), dtype).reshape(shape)


def encode(message: Any) -> bytes:
    """Tuples arrive as lists."""
    return msgspec.msgpack.encode(message, enc_hook=_plain)


def decode(data: bytes) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_array)


class Line:
    """From a group's first rank to all the others. The sender never waits."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sending: deque[Any] = deque()

    def send(self, message: Any) -> None:
        data = encode(message)
        framed = torch.frombuffer(bytearray((len(data).to_bytes(_HEADER) + data).ljust(_FRAME)), dtype=torch.uint8)
        while self._sending and self._sending[0].is_completed():
            self._sending.popleft().wait()  # which raises if it failed
        for part in (framed[:_FRAME], framed[_FRAME:]) if len(framed) > _FRAME else (framed,):
            self._sending.append(self._group.raw.broadcast(part, 0))

    def flush(self) -> None:
        while self._sending:
            self._sending.popleft().wait()

    def receive(self) -> Any:
        first = _bytes(self._group.broadcast(torch.empty(_FRAME, dtype=torch.uint8)))
        end = _HEADER + int.from_bytes(first[:_HEADER])
        rest = _bytes(self._group.broadcast(torch.empty(end - _FRAME, dtype=torch.uint8))) if end > _FRAME else b""
        return decode(first[_HEADER:end] + rest)


def gather(group: Group, message: Any) -> list[Any]:
    """Every rank's, on every rank."""
    data = encode(message)
    sizes = group.all_gather(torch.tensor([len(data)])).tolist()
    padded = group.all_gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8))
    return [decode(_bytes(own[:size])) for own, size in zip(padded.chunk(group.size), sizes, strict=True)]


def _bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
