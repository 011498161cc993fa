import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Tiny random models that transformers builds and saves, each made once."""
    from support.tiny_models import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("models"))
