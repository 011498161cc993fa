"""The launchers for several machines, each on this machine's loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from support.servers import events, eventually, has_ended
from support.tiny_models import expected_logprobs

# A head always starts the dashboard's process, which asks cloud metadata services about the machine and reports to
# Ray's makers, even with usage statistics off. So ours has none. The switch that keeps Ray's processes on loopback
# would also forbid a second node, so this command alone runs with Linux's default, and is told its address.
RAY_START = """
import ray._private.services, ray.scripts.scripts
ray._private.services.start_api_server = lambda *arguments, **options: (None, None)
ray._private.services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
ray.scripts.scripts.main()
"""
REQUEST = """
import json, sys, psutil, polyport
llm = polyport.LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, distributed_executor_backend=sys.argv[2])
[result] = llm.generate("Hello", polyport.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0))
[answer] = result.outputs
report = {
    "tokens": result.prompt_token_ids + answer.token_ids,
    "logprobs": [each[token].logprob for token, each in zip(answer.token_ids, answer.logprobs)],
    "listening": [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"],
}
print(json.dumps(report), flush=True)
"""
THEN_ANOTHER = """
input()
try:
    llm.generate("Hello")
except polyport.PolyportError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def _no_name_server(monkeypatch):
    """torch's store looks up its peers' names."""
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def python(*arguments, **options):
    """Ends it, and all that it has started."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, process_group=0, **options) as process:
        try:
            yield process
        finally:
            for each in family(process) if process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def family(process):
    return [own := psutil.Process(process.pid), *own.children(recursive=True)]


def assert_is_right(report, model):
    assert set(report["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    expected = expected_logprobs(model, report["tokens"])[-6:-1].max(-1)
    assert report["tokens"][-5:] == expected.indices.tolist()
    assert report["logprobs"] == pytest.approx(expected.values.tolist(), abs=3e-4)


@pytest.fixture
def cluster():
    """Two nodes with one CPU each. Yields the environment of a driver, and the second node."""
    with ExitStack() as stack:
        folder, port = stack.enter_context(tempfile.TemporaryDirectory()), free_port()  # sockets need a short path
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1] / "standins/offline_ray"), *sys.path]),
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a route to a public DNS server
            "GLOO_SOCKET_IFNAME": "lo",
        }
        common = ["--block", "--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', "--node-ip-address=127.0.0.1"]
        common += ["--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"]
        head = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
        for flags in (head, [f"--address=127.0.0.1:{port}"]):
            command = ["-uc", RAY_START, "start", *common, *flags]
            node = stack.enter_context(python(*command, env=environment, stdout=subprocess.PIPE))
            assert any("--block" in line for line in node.stdout)
        yield environment, node


def test_two_ray_nodes_serve_a_request_and_report_a_killed_worker(checkpoints, cluster):
    (environment, second), pipes = cluster, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with python("-c", REQUEST + THEN_ANOTHER, checkpoints.folder(), "ray", env=environment, **pipes) as driver:
        assert_is_right(json.loads(driver.stdout.readline()), checkpoints.reference())
        [worker] = [each for each in family(second) if "_Actor.work" in " ".join(each.cmdline())]
        worker.send_signal(signal.SIGKILL)
        eventually(lambda: has_ended(worker))
        assert "the worker of rank 1 has ended" in driver.communicate("\n", timeout=60)[0]
        assert driver.returncode == 0


def torchrun(*arguments, **options):
    flags = ("--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}")
    return python("-m", "torch.distributed.run", *flags, *arguments, stdout=subprocess.PIPE, **options)


def test_a_server_under_torchrun_finishes_its_requests_when_every_rank_is_signalled(checkpoints):
    flags = ("--device=cpu", "--port=0", "--max-num-seqs=4", "--max-num-batched-tokens=23", "--enforce-eager")
    layout = ("--tensor-parallel-size=2", "--distributed-executor-backend=torchrun")
    body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with torchrun("-m", "polyport", "serve", checkpoints.folder(), *flags, *layout) as agent:
        url = agent.stdout.readline().split()[-1]
        with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60) as response:
            first = next(parts := response.iter_text())
            for rank in psutil.Process(agent.pid).children():
                rank.terminate()
            assert events(first + "".join(parts))[-1]["choices"][0]["finish_reason"] == "length"
        assert agent.wait(30) == 0


def test_torchrun_serves_a_request_from_rank_0(checkpoints, tmp_path):
    (script := tmp_path / "script.py").write_text(REQUEST)
    with torchrun(script, checkpoints.folder(), "torchrun") as agent:
        [line] = agent.communicate(timeout=300)[0].splitlines()
    assert agent.returncode == 0
    assert_is_right(json.loads(line), checkpoints.reference())
