import pytest

from polyport.parallel import start
from support import workers


@pytest.fixture(scope="package", autouse=True)
def _no_workers_left():
    yield
    workers.end_all()


@pytest.fixture
def reused_workers(monkeypatch):
    monkeypatch.setattr(start, "LocalLauncher", workers.ReusingLauncher)
