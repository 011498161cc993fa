"""The loop of the engine's process: obey orders, run a step, report its tokens. It never sees text."""

import os
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from polyport.engine.answer import Answer
from polyport.errors import EngineError, OutOfMemoryError, PolyportError, RequestError
from polyport.intake import Request
from polyport.llm import LLM
from polyport.parallel.leader import Leader
from polyport.registry.report import report
from polyport.remote.channel import Channel, Details, Failed, Progress, Ready, Update
from polyport.sampling_params import SamplingParams

_REPORT_INTERVAL = 0.005
"""Seconds. Faster steps are reported together, except for an answer's first and last tokens."""
_SHARED_CORES_INTERVAL = 0.05
"""The same where the model runs on the cores that also serve HTTP, so that each report is paid for in tokens."""
_COMPILING_THREADS = 4
_LOADING_THREADS = 8
"""They only wait for the disk, and an adapter that is in memory should not wait behind them."""


class Worker:
    """An order is the name of a public method, followed by its arguments."""

    def __init__(self, llm: LLM, inbox: SimpleQueue[Any], reports: Channel) -> None:
        self._llm, self._engine, self._inbox, self._reports = llm, llm.engine, inbox, reports
        self._compilers, self._loaders = ThreadPoolExecutor(_COMPILING_THREADS), ThreadPoolExecutor(_LOADING_THREADS)
        self._jobs: dict[int, dict[int, Answer]] = {}
        """Each one's unfinished answers, by index. It is empty while the job is being prepared."""
        self._places: dict[Answer, tuple[int, int]] = {}
        self._unreported: dict[Answer, None] = {}
        self._due, self._interval = 0.0, _SHARED_CORES_INTERVAL if llm.platform.takes_host_cores else _REPORT_INTERVAL
        if isinstance(self._engine, Leader):
            self._engine.on_failure = lambda cause: inbox.put(("give_up", cause))
        self._warm_up()

    def run(self) -> None:
        llm, engine, inbox = self._llm, self._engine, self._inbox
        self._reports.queue(
            Ready(llm.max_model_len, llm.dtype, report(llm.binding), llm.explain(), engine.statistics())
        )
        while True:
            if engine.is_idle:
                self._reports.drain()
                self._obey(*inbox.get())
            for _ in range(inbox.qsize()):
                self._obey(*inbox.get())
            try:
                self._report(engine.step())
            except OutOfMemoryError as error:  # the engine has dropped everything, and can go on
                for job in [job for job, answers in self._jobs.items() if answers]:
                    self.fail(job, error)
            self._reports.flush()  # a parent that is slow to read must not hold up a step

    def add(self, job: int, pickled: bytes) -> None:
        self._jobs[job] = {}
        try:
            requests: list[Request] = pickle.loads(pickled)
        except Exception as error:  # a class that only the user's script has
            self.fail(job, RequestError(f"a request must hold only plain data: {error}"))
            return
        if any(request.lark for request in requests):
            self._compilers.submit(self._prepare_slowly, job, requests)
        elif any(request.adapter for request in requests):
            self._loaders.submit(self._prepare_slowly, job, requests)
        else:
            self.admit(job, self._answers(requests))

    def admit(self, job: int, answers: list[Answer]) -> None:
        if job in self._jobs:
            self._jobs[job] = dict(enumerate(answers))
            self._places.update((answer, (job, index)) for index, answer in enumerate(answers))
            self._engine.add(answers)

    def abort(self, job: int, indices: Sequence[int] | None = None) -> None:
        own = self._jobs.get(job, {})
        answers = [own[index] for index in (own if indices is None else indices) if index in own]
        self._engine.abort(answers)
        for answer in answers:
            self._forget(answer)
        if indices is None:
            self._jobs.pop(job, None)

    def fail(self, job: int, error: PolyportError) -> None:
        self.abort(job)
        self._reports.queue(Failed(job, error))

    def give_up(self, cause: str) -> None:
        """A worker may die while there is nothing to run."""
        raise EngineError(cause)

    def close(self) -> None:
        self._llm.close()
        os._exit(0)

    def _obey(self, order: str, *arguments: Any) -> None:
        getattr(self, order)(*arguments)

    def _answers(self, requests: list[Request]) -> list[Answer]:
        return [answer for request in requests for answer in self._llm.answers(request)]

    def _prepare_slowly(self, job: int, requests: list[Request]) -> None:
        """In a thread."""
        try:
            if job in self._jobs:
                self._inbox.put(("admit", job, self._answers(requests)))
        except PolyportError as error:
            self._inbox.put(("fail", job, error))
        except BaseException as error:  # a panic in Rust is not an Exception
            self._inbox.put(("fail", job, RequestError(f"the request could not be prepared: {error!r:.500}")))

    def _report(self, advanced: list[Answer]) -> None:
        self._unreported.update(dict.fromkeys(advanced))
        if (now := time.monotonic()) >= self._due or self._engine.is_idle:
            answers, self._due = list(self._unreported), now + self._interval
        elif not (answers := [answer for answer in dict.fromkeys(advanced) if _is_at_an_end(answer)]):
            return
        self._reports.queue(Progress(list(map(self._update, answers)), self._engine.statistics()))

    def _update(self, answer: Answer) -> Update:
        """The new tokens move out of the output: the other process keeps them."""
        output, details = answer.output, None
        if _is_at_an_end(answer):
            scores = answer.request.prompt_logprobs if answer.scores_prompt and _is_new(answer) else None
            error = str(output.stop_reason) if output.finish_reason == "error" else None
            details = Details(
                answer.cached_tokens or 0, scores, output.num_draft_tokens, output.num_accepted_tokens, error
            )
        update = *self._places[answer], output.token_ids, output.logprobs, details
        output.token_ids, output.logprobs = [], None if output.logprobs is None else []
        del self._unreported[answer]
        if output.finish_reason:
            self._forget(answer)
        return update

    def _forget(self, answer: Answer) -> None:
        job, index = self._places.pop(answer)
        self._unreported.pop(answer, None)
        del self._jobs[job][index]
        if not self._jobs[job]:
            del self._jobs[job]

    def _warm_up(self) -> None:
        prompt = {"prompt_token_ids": [0] * min(4, self._llm.max_model_len - 1)}
        self._llm.generate(prompt, SamplingParams(max_tokens=3), use_tqdm=False)
        with suppress(RequestError):  # not every tokenizer suits a grammar
            self._llm.generate(prompt, SamplingParams(max_tokens=3, structured_outputs={"regex": ".+"}), use_tqdm=False)


def _is_new(answer: Answer) -> bool:
    return len(answer.tokens) - len(answer.output.token_ids) == len(answer.request.prompt_token_ids)


def _is_at_an_end(answer: Answer) -> bool:
    return answer.output.finish_reason is not None or _is_new(answer)
