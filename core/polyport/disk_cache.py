"""Where disposable files live: probe verdicts and compiled kernels."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    """It may not exist yet, and may be read-only or damaged: nothing may depend on it."""
    return Path(os.environ.get("POLYPORT_CACHE_DIR") or user_cache_path("polyport")) / name
