"""The life of the engine's process. It ends when its parent does, whatever it is doing then."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from polyport.errors import EngineError, PolyportError
from polyport.quick_start import import_in_own_process
from polyport.remote.channel import Channel

_SECONDS_TO_DISMISS = 5


def main(inward: int, outward: int) -> None:
    # A service manager signals every process, and the parent still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orders, reports = Channel(inward, "r"), Channel(outward, "w")
    inbox: SimpleQueue[Any] = SimpleQueue()
    must_dismiss = threading.Event()
    threading.Thread(target=_listen, args=(orders, inbox, must_dismiss), daemon=True).start()

    import_in_own_process()
    from polyport.llm import LLM
    from polyport.options import EngineOptions
    from polyport.remote.worker import Worker

    model, options = inbox.get()
    with suppress(ConnectionError):
        try:
            worker = Worker(LLM(model, **options), inbox, reports)
        except (PolyportError, OSError) as error:
            reports.queue(error)
            reports.drain()
            return
        if EngineOptions(**options).is_under_torchrun:  # those ranks would take our silent end for a crash
            must_dismiss.set()
        gc.freeze()  # a full collection over torch's objects would hold up a step
        try:
            worker.run()
        except EngineError as error:
            reports.queue(error)
            reports.drain()
            os._exit(1)


def _listen(orders: Channel, inbox: SimpleQueue[Any], must_dismiss: threading.Event) -> None:
    try:
        with suppress(EOFError):
            while True:
                for order in orders.receive():
                    if order is None:
                        if must_dismiss.is_set():
                            inbox.put(("close",))
                            time.sleep(_SECONDS_TO_DISMISS)
                        return
                    inbox.put(order)
    finally:
        os._exit(0)
