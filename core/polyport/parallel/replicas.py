"""Data parallelism. The user's process leads one replica, and hands requests to the leaders of the others."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from polyport.engine.answer import Answer
from polyport.engine.engine import Statistics
from polyport.grammars import Grammars
from polyport.lora.files import AdapterFiles
from polyport.parallel.interrupts import interrupts_deferred
from polyport.parallel.leader import Leader
from polyport.parallel.messages import Line
from polyport.parallel.routing import Router
from polyport.parallel.wire import Packer, Unpacker, adapter_files
from polyport.results import Logprob, TokenLogprobs

_IDLE_SECONDS = 0.002
"""With nothing of its own to run, a step waits this long for the others, so that new requests are not held up."""


def _listen(line: Line, inbox: SimpleQueue[Any], source: int) -> threading.Thread:
    """The last message is None."""

    def run() -> None:
        with suppress(RuntimeError):
            while (message := line.receive()) is not None:
                inbox.put((source, message))
        inbox.put((source, None))

    thread = threading.Thread(target=run, name="polyport-replicas", daemon=True)
    thread.start()
    return thread


class Replicas(Leader):
    def __init__(self, *arguments: Any) -> None:
        self._away: dict[int, Answer] = {}
        self._places: dict[Answer, tuple[int, int]] = {}
        """The replica and the number of each answer that is away."""
        self._heard: dict[int, float] = {}
        """When each replica that has work last spoke."""
        self._statistics: dict[int, Statistics] = {}
        self._unsent: dict[int, list[Any]] = {}
        super().__init__(*arguments)
        self._counter, self._inbox = count(), SimpleQueue[Any]()
        self._packers = {replica: Packer() for replica in self.world.orders}
        self._listeners = [_listen(line, self._inbox, replica) for replica, line in self.world.reports.items()]

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._away

    def statistics(self) -> Statistics:
        own = super().statistics()
        total = Statistics(*map(sum, zip(own, *self._statistics.values(), strict=True)))
        return total._replace(
            pages=own.pages * self.world.layout.replicas,
            verified_drafts=own.verified_drafts,
            accepted_drafts=own.accepted_drafts,
        )

    @interrupts_deferred()
    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            if replica := self._router.route(answer):
                number = next(self._counter)
                self._away[number], self._places[answer] = answer, (replica, number)
                self._unsent.setdefault(replica, []).append((number, self._packers[replica].pack(answer)))
                answer.grammar = None
            else:
                super().add([answer])
        self._send()

    @interrupts_deferred()
    def abort(self, answers: Iterable[Answer]) -> None:
        super().abort(answers)
        if not self._stepping:
            self._send()

    def reset(self) -> None:
        self.abort(list(self._places))
        super().reset()
        cached = self.capacity.pages * self.capacity.page_size * self._prefix_caching
        self._router = Router(self.world.layout.replicas, cached)

    def healthy_step(self) -> list[Answer]:
        patience = _IDLE_SECONDS if super().is_idle else 0
        advanced = super().healthy_step()
        self._stepping = True
        with suppress(Empty):
            while True:
                self._take(advanced, *self._inbox.get(timeout=patience))
                patience = 0
        self._stepping = False
        self.abort(())
        for answer in advanced:
            if len(answer.tokens) == len(answer.request.prompt_token_ids) + 1 and self.holds(answer):
                self._router.began(answer)
        return advanced

    def forget(self, files: AdapterFiles) -> None:
        super().forget(files)
        for replica in self.world.orders:
            self._unsent.setdefault(replica, []).append((None, files))

    def holds(self, answer: Answer) -> bool:
        return answer in self._places or super().holds(answer)

    def overdue(self, now: float) -> str | None:
        late = [replica for replica, heard in list(self._heard.items()) if now - heard > self._step_seconds]
        return f"replica {late[0]}" if late and self._inbox.empty() else super().overdue(now)

    def dismiss(self) -> None:
        super().dismiss()
        for line in self.world.orders.values():
            line.send(None)
        for listener in self._listeners:
            listener.join(self._step_seconds)

    def _drop(self, answer: Answer) -> None:
        self._router.ended(answer)
        if answer not in self._places:
            super()._drop(answer)
            return
        replica, number = self._places.pop(answer)
        self._unsent.setdefault(replica, []).append((number, None))
        del self._away[number]

    def _send(self) -> None:
        while self._unsent:
            replica, orders = self._unsent.popitem()
            if not self.failure:
                self._heard.setdefault(replica, time.monotonic())
                with suppress(RuntimeError):  # its listener reports that it is gone
                    self.world.orders[replica].send(orders)

    def _take(self, advanced: list[Answer], replica: int, report: Any) -> None:
        if report is None:
            raise RuntimeError(f"replica {replica} has ended")
        updates, figures = report
        self._statistics[replica] = statistics = Statistics(*figures)
        self._heard[replica] = time.monotonic()
        # An idle replica may have sent this before our latest orders reached it.
        if not statistics.running + statistics.waiting and all(own != replica for own, _ in self._places.values()):
            del self._heard[replica]
        for number, tokens, logprobs, scores, cached, drafts, accepted, error in updates:
            if (answer := self._away.get(number)) is None:
                continue
            output, answer.cached_tokens = answer.output, cached
            self.verified_drafts += drafts - output.num_draft_tokens
            self.accepted_drafts += accepted - output.num_accepted_tokens
            output.num_draft_tokens, output.num_accepted_tokens = drafts, accepted
            if scores:
                answer.request.prompt_logprobs = list(map(_read_logprobs, scores))
            for token, own in zip(tokens, logprobs or [None] * len(tokens), strict=True):
                advanced.append(answer)
                answer.tokens.append(token)
                if answer.take(token, _read_logprobs(own)):
                    break
            if error and not output.finish_reason:
                advanced.append(answer)
                answer.finish("error", error)
            if output.finish_reason:
                self._drop(answer)


def _read_logprobs(plain: Any) -> TokenLogprobs | None:
    return plain and {token: Logprob(**entry) for token, entry in plain.items()}


def serve_replica(engine: Leader, grammars: Grammars) -> None:
    """Lead a replica on the orders of the user's process, until it sends None.

    An order is a number with an answer to add, a number alone to abort, or no number and an adapter to forget.
    """
    replica, inbox = engine.world.layout.replica, SimpleQueue[Any]()
    reports, unpacker = engine.world.reports[replica], Unpacker(grammars.compile)
    answers, numbers = dict[int, Answer](), dict[Answer, int]()
    _listen(engine.world.orders[replica], inbox, 0)
    while True:
        refused = []
        for _ in range(inbox.qsize() or engine.is_idle):
            if (orders := inbox.get()[1]) is None:
                reports.send(None)
                reports.flush()
                return
            for number, packed in orders:
                if number is None:
                    engine.forget(adapter_files(packed))
                elif packed:
                    answers[number] = answer = unpacker.unpack(*packed)
                    numbers[answer] = number
                    if answer.output.finish_reason:
                        refused.append(answer)
                    else:
                        engine.add([answer])
                else:
                    engine.abort([answer := answers.pop(number)])
                    del numbers[answer]
        advanced = [each for each in refused if each in numbers] + engine.step()
        updates = [(numbers[answer], *_news(answer)) for answer in dict.fromkeys(advanced)]
        reports.send((updates, engine.statistics()))


def _news(answer: Answer) -> tuple[Any, ...]:
    """The new tokens move out of its output."""
    output, request = answer.output, answer.request
    tokens, logprobs, scores = output.token_ids, output.logprobs, request.prompt_logprobs
    is_new = len(answer.tokens) == len(request.prompt_token_ids) + len(tokens)
    output.token_ids, output.logprobs = [], None if logprobs is None else []
    error = output.stop_reason if output.finish_reason == "error" else None
    counts = answer.cached_tokens, output.num_draft_tokens, output.num_accepted_tokens
    return tokens, logprobs, scores if is_new else None, *counts, error
