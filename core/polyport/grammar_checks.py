"""Work on a user's grammar that has no bound of its own, done in a process that a deadline can end.

A few thousand characters of schema can keep the compiler busy for hours, and a thread cannot be stopped.
"""

import faulthandler
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from weakref import finalize

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from polyport.errors import RequestError
from polyport.subprocesses import start_python

DEADLINE_SECONDS = 10
STACK_BYTES = 2**29
"""The compiler recurses along each chain of references, and an ordinary stack's overflow would end the process."""
_TASKS: dict[str, Callable[[str], str]] = {"compile": LLMatcher.validate_grammar, "translate": gbnf_to_lark}
_REMEMBERED = 256


class _Checker:
    """Its process ends when its input closes, and so with ours."""

    def __init__(self) -> None:
        self.process = start_python(__name__, "serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        finalize(self, _end, self.process, os.getpid())


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError), process:
            process.kill()


_idle: list[_Checker] = []
os.register_at_fork(after_in_child=_idle.clear)


def check_compiles_in_time(lark: str) -> None:
    """Any other fault is left to the real compiler, which knows the tokenizer."""
    _result("compile", lark)


def lark_from_gbnf(gbnf: str) -> str:
    return _result("translate", gbnf)


def _result(task: str, text: str) -> str:
    result, problem = _ask(task, text)
    if problem:
        raise RequestError(problem)
    return result


@lru_cache(_REMEMBERED)
def _ask(task: str, text: str) -> tuple[str, str | None]:
    """A refusal is remembered too, so that a client which tries again costs nothing."""
    checker = _take_checker()
    requests, answers = checker.process.stdin, checker.process.stdout
    assert requests and answers
    with suppress(BrokenPipeError):
        requests.write(json.dumps([task, text, DEADLINE_SECONDS]).encode() + b"\n")
        requests.flush()
    if not (line := answers.readline()):
        return "", f"the schema or grammar is too complex: it did not compile within {DEADLINE_SECONDS} s"
    _idle.append(checker)
    return tuple(json.loads(line))


def _take_checker() -> _Checker:
    with suppress(IndexError):
        while True:
            if (checker := _idle.pop()).process.poll() is None:
                return checker
    return _Checker()


def serve() -> None:
    threading.stack_size(STACK_BYTES)
    with open(os.devnull, "w") as nowhere, ThreadPoolExecutor(1) as thread:  # noqa: PTH123
        for line in sys.stdin:
            task, text, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)  # it needs no GIL
            done = thread.submit(_TASKS[task], text)
            error = done.exception()
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(["", f"{error!s:.500}" or repr(error)] if error else [done.result(), None]), flush=True)
