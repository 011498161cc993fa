"""Messages between our own two processes, one way over an inherited pipe."""

import os
import pickle
import selectors
from io import FileIO
from typing import Any, Literal, NamedTuple

from polyport.errors import PolyportError
from polyport.results import TokenLogprobs

_HEADER = 8
_READ_SIZE = 2**16


class Channel:
    def __init__(self, descriptor: int, mode: Literal["r", "w"]) -> None:
        os.set_blocking(descriptor, mode == "r")
        self.end = FileIO(descriptor, mode)
        self._unread, self._unsent = bytearray(), bytearray()

    def queue(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += len(data).to_bytes(_HEADER)
        self._unsent += data

    def drain(self) -> None:
        """Wait until the pipe has taken all that is queued."""
        while not self.flush():
            with selectors.DefaultSelector() as selector:
                selector.register(self.end, selectors.EVENT_WRITE)
                selector.select()

    def flush(self) -> bool:
        """Send what the pipe takes without waiting. Returns whether that was all."""
        if self._unsent:
            del self._unsent[: self.end.write(self._unsent) or 0]
        return not self._unsent

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the other process has gone."""
        if not (data := self.end.read(_READ_SIZE)):
            raise EOFError
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= (size := _HEADER + int.from_bytes(unread[:_HEADER])):
            messages.append(pickle.loads(unread[_HEADER:size]))
            del unread[:size]
        return messages


class Ready(NamedTuple):
    max_len: int
    dtype: Any
    binding: dict[str, Any]
    explanation: str
    statistics: Any


class Details(NamedTuple):
    """What comes with an answer's first and last tokens."""

    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None
    draft_tokens: int
    accepted_tokens: int
    error: str | None


Update = tuple[int, int, list[int], list[TokenLogprobs] | None, Details | None]
"""A job, one of its answers, and that answer's new tokens. It is a plain tuple, since a step makes hundreds."""


class Progress(NamedTuple):
    updates: list[Update]
    statistics: Any


class Failed(NamedTuple):
    job: int
    error: PolyportError
