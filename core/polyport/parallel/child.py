"""The life of a worker on the user's machine. It ends when its parent does, whatever it is doing then."""

import os
import shutil
import signal
import threading
from multiprocessing.connection import Connection


def main(descriptor: int) -> None:
    # A service manager signals every process, and the parent still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = Connection(descriptor, writable=False)
    folder, assignment = os.fsdecode(pipe.recv_bytes()), pipe.recv_bytes()
    threading.Thread(target=_end_with_parent, args=(pipe, folder), daemon=True).start()

    from polyport.parallel.launcher import Assignment
    from polyport.parallel.messages import decode
    from polyport.parallel.start import work

    os._exit(0 if work(Assignment(*decode(assignment))) else 1)


def _end_with_parent(pipe: Connection, folder: str) -> None:
    pipe.poll(None)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
