"""The life of the engine's process. It ends when its parent does, whatever it is doing then."""

import gc
import os
import signal
import socket
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from polyport.errors import PolyportError
from polyport.remote.channel import Channel


def main(inward: int, outward: int) -> None:
    # A service manager signals every process, and the parent still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orders, reports = (Channel(socket.socket(fileno=each)) for each in (inward, outward))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(orders, inbox), daemon=True).start()

    from polyport.llm import LLM
    from polyport.remote.worker import Worker

    model, options = inbox.get()
    with suppress(ConnectionError):
        try:
            worker = Worker(LLM(model, **options), inbox, reports)
        except (PolyportError, OSError) as error:
            reports.queue(error)
            reports.drain()
            return
        gc.freeze()  # a full collection over torch's objects would hold up a step
        worker.run()


def _listen(orders: Channel, inbox: SimpleQueue[Any]) -> None:
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                for order in orders.receive():
                    inbox.put(order)
    finally:
        os._exit(0)
