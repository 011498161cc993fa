"""Probes: their verdicts, their cache, and their isolation."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from polyport.registry.binding import bind
from polyport.registry.report import report
from support import toy_kernels as toys
from support.platforms import HostPlatform


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYPORT_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def isolated(monkeypatch):
    monkeypatch.setattr(HostPlatform, "isolates_probes", True)


def start(kernel):
    """The backend that was bound, and the reason why the kernel was passed over, if it was."""
    catalogue = toys.catalogue(first=kernel, second=toys.Honest)
    [entry] = report(bind([toys.norm_chain()], HostPlatform(), catalogue=catalogue))["bindings"]
    return entry["backend"], "".join(entry["passed_over"].get(f"first.{kernel.__name__}", []))


def calls(cache):
    return (cache / "calls").read_text().split()


def test_a_wrong_kernel_is_passed_over_once_and_for_all(cache, caplog):
    for _ in range(2):
        backend, reason = start(toys.Wrong)
        assert backend == "second"
        assert "off by 0.01" in reason
    assert len(calls(cache)) == 1
    assert "Passing over first.Wrong" in caplog.text


def test_an_exception_may_pass_so_it_is_not_remembered(cache):
    assert all("RuntimeError: no kernel image" in start(toys.Raises)[1] for _ in range(2))
    assert len(calls(cache)) == 2


def test_a_verdict_lasts_only_as_long_as_the_driver(cache, monkeypatch):
    start(toys.Counted), start(toys.Counted)
    monkeypatch.setattr(HostPlatform, "describe", lambda self: {"driver": "newer"})
    start(toys.Counted)
    assert len(calls(cache)) == 2


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[1]", b'{"failure": 3}'])
def test_a_damaged_record_is_rebuilt(cache, damage):
    start(toys.Wrong)
    for record in (cache / "probes").iterdir():
        record.write_bytes(damage)
    assert start(toys.Wrong)[0] == start(toys.Wrong)[0] == "second"
    assert len(calls(cache)) == 2


def test_a_cache_that_cannot_be_written_does_no_harm(cache):
    (cache / "probes").write_text("a file where the folder should be")
    assert start(toys.Counted)[0] == "first"


@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize(
    ("kernel", "message"), [(toys.Crashes, "crashed its process (Segmentation"), (toys.Hangs, "hung")]
)
def test_a_crash_or_a_hang_is_isolated_and_remembered(cache, monkeypatch, kernel, message):
    monkeypatch.setenv("POLYPORT_PROBE_TIMEOUT", "2" if kernel is toys.Hangs else "600")
    for _ in range(2):
        backend, reason = start(kernel)
        assert backend == "second"
        assert message in reason
    [prober] = calls(cache)
    with pytest.raises(ProcessLookupError):
        os.kill(int(prober), 0)


@pytest.mark.usefixtures("isolated")
def test_two_starts_at_once_share_the_cache(cache):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, [toys.Counted] * 2)) == [("first", "")] * 2
    probed = calls(cache)
    assert str(os.getpid()) not in probed
    assert (start(toys.Counted), calls(cache)) == (("first", ""), probed)


@pytest.mark.usefixtures("isolated")
def test_a_kernel_that_no_other_process_can_import_is_probed_here(cache):
    class Local(toys.Wrong):
        pass

    assert start(Local)[0] == "second"
    assert str(os.getpid()) in calls(cache)


@pytest.mark.usefixtures("isolated")
def test_probes_run_at_once_and_only_the_one_that_crashes_is_blamed(cache, monkeypatch):
    monkeypatch.setenv("POLYPORT_PROBE_WORKERS", "2")
    monkeypatch.setattr(HostPlatform, "replay_sizes", (1, 8))
    catalogue = toys.catalogue(first=toys.CrashesWithOffset)
    binding = bind([toys.norm_chain(), toys.norm_chain(offset=1.0)], HostPlatform(), catalogue=catalogue)
    chosen = {choice.candidate.run[0].offset: choice.candidate.backend for _, choice in binding.choices()}
    assert chosen == {0: "first", 1: "reference"}
    first, second, alone, *rehearsed = calls(cache)
    assert len({first, second, alone, str(os.getpid())}) == 4
    assert len(rehearsed) == 2
