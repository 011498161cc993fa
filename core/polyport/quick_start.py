"""Most of a start with cached kernels goes on imports. These make them cheaper."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_UNUSED_BY_US = ("sklearn", "torchvision")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make a million objects and no garbage. Looking through them again and again takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_in_own_process() -> None:
    """Import the engine, in a process that runs no user's script.

    transformers imports some large packages just because they are installed. It looks for each only once, so they
    are hidden from that one look, and anything else can still import them.
    """
    if "polyport.llm" in sys.modules:
        return
    hidden = [name for name in _UNUSED_BY_US if name not in sys.modules]
    with collector_paused():
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            utilities = import_module("transformers.utils")
            for name in hidden:
                getattr(utilities, f"is_{name}_available")()
        finally:
            for name in hidden:
                del sys.modules[name]
        import_module("polyport.llm")
        gc.freeze()  # modules live for good, so later collections need not look at them
