"""Keeping slow work off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def inline_if(is_quick: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Going to a thread and back costs a first token up to half a millisecond."""
    return work(*arguments) if is_quick else await asyncio.to_thread(work, *arguments)
