"""From a job's progress to the bytes of a response, whole or as server-sent events."""

import secrets
import time
from typing import Any, ClassVar, NamedTuple

import msgspec

from polyport.remote.job import Job
from polyport.results import TokenLogprobs
from polyport.serving.bodies import Generation
from polyport.serving.refusals import Refusal

_QUICKLY_WRITTEN_TOKENS = 64


class Piece(NamedTuple):
    """What one answer has gained. It is a copy, so a thread may read it while the answer grows."""

    choice: int
    is_first: bool
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None


class Reply:
    """A subclass reads its request when it is made, which may happen in a thread."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """What OpenAI calls a whole response, and a chunk."""

    def __init__(self, body: Generation, model: str, job: Job) -> None:
        self.job, self.is_streamed, self._options = job, body.stream, body.stream_options
        self._returns_ids = body.return_token_ids
        identity, kind = self.id_prefix + secrets.token_hex(16), self.objects[body.stream]
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._sent = dict.fromkeys(range(len(job.answers)), (0, 0))
        """The characters and tokens of each answer that has more to send."""
        self._completion_tokens = 0

    def choice(self, piece: Piece) -> dict[str, Any] | None:
        """The fields that only this kind of reply has, or None if there is nothing to send yet."""
        raise NotImplementedError

    def take_pieces(self) -> list[Piece]:
        pieces, answers = [], self.job.answers
        for index, (characters, tokens) in list(self._sent.items()):
            output = answers[index].output
            if output.finish_reason == "error":
                raise Refusal(str(output.stop_reason))
            if len(output.token_ids) > tokens and self._may_send(index):
                ids, logprobs = output.token_ids[tokens:], output.logprobs and output.logprobs[tokens:]
                pieces.append(Piece(index, not tokens, output.text[characters:], ids, logprobs, output.finish_reason))
                self._sent[index] = len(output.text), len(output.token_ids)
                if output.finish_reason:
                    del self._sent[index]
        return pieces

    def is_slow(self, pieces: list[Piece]) -> bool:
        return sum([len(piece.token_ids) for piece in pieces]) > _QUICKLY_WRITTEN_TOKENS

    def write(self, pieces: list[Piece], is_last: bool) -> bytes:
        choices = [choice for piece in pieces if (choice := self._whole_choice(piece))]
        if not self.is_streamed:
            return msgspec.json.encode(self._head | {"choices": choices, "usage": self._usage()})
        options, head = self._options, self._head
        if options.include_usage:
            head = head | {"usage": self._usage() if options.continuous_usage_stats else None}
        events = [event(head | {"choices": [choice]}) for choice in choices]
        if is_last and options.include_usage:
            events.append(event(head | {"choices": [], "usage": self._usage()}))
        return b"".join([*events, DONE] if is_last else events)

    def _may_send(self, index: int) -> bool:
        return True

    def _whole_choice(self, piece: Piece) -> dict[str, Any] | None:
        self._completion_tokens += len(piece.token_ids)
        if (own := self.choice(piece)) is None:
            return None
        choice = {"index": piece.choice, "finish_reason": piece.finish_reason, "logprobs": None, **own}
        return choice | {"token_ids": piece.token_ids} if self._returns_ids else choice

    def _has_news(self, piece: Piece) -> bool:
        """Beside any text."""
        return bool(piece.is_first or piece.finish_reason or piece.logprobs or self._returns_ids)

    def _usage(self) -> dict[str, Any]:
        prompt, cached = self.job.prompt_usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


DONE = b"data: [DONE]\n\n"


def event(body: Any) -> bytes:
    data = msgspec.json.encode(body)
    if not data.isascii():  # some clients split lines at these too
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
