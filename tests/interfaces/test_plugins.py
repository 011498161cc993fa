"""The example plugin, installed with pip as a user would, beside three plugins that are at fault."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAULTY = """
[polyport.backends]
broken = raises_on_import:BACKEND
outdated = old_plugin:BACKEND
sdpa = old_plugin:BACKEND

[polyport.platforms]
broken = raises_on_import:Platform
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    source, site = shutil.copytree(ROOT / "examples/abacus", folder / "source"), folder / "site"
    install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    (site / "faulty-1.dist-info").mkdir()
    (site / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    (site / "faulty-1.dist-info/entry_points.txt").write_text(FAULTY)
    (site / "raises_on_import.py").write_text("assert False, 'no driver'")
    (site / "old_plugin.py").write_text("class BACKEND: api_version = 0")
    paths = os.pathsep.join(filter(None, [str(site), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": paths,
        "ABACUS": "1",
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(folder),
    }

    def run(*arguments, status=0):
        command = [sys.executable, *map(str, arguments)]
        ended = subprocess.run(command, env=environment, cwd=source, capture_output=True, text=True)
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended

    return run


def test_the_example_is_short():
    files = [*(ROOT / "examples/abacus").rglob("*.py"), ROOT / "examples/abacus/pyproject.toml"]
    assert sum(len(file.read_text().splitlines()) for file in files) < 150


def test_a_model_runs_on_it_despite_the_faulty_ones(python, tmp_path):
    script = f"""
import pathlib
from support.tiny_models import Checkpoints
from support.vendor_checks import assert_llama_matches
print(assert_llama_matches(Checkpoints(pathlib.Path({str(tmp_path)!r})), "abacus", dtype="float32"))
"""
    ended = python("-c", script)
    assert all(each in ended.stdout for each in ("abacus.NormedProduct", "abacus.DecodeAttention", "32 tokens a page"))
    assert "The slow reference runs" in ended.stderr


def test_it_passes_the_kit_both_ways(python):
    [report] = json.loads(python("-m", "polyport", "conformance", "--device", "abacus", "--json").stdout)
    assert (report["backend"], report["failed"]) == ("abacus", [])
    assert f"{report['passed'] + 1} passed" in python("-m", "pytest", "-q", "test_abacus.py").stdout


def test_faulty_plugins_are_reported_and_stop_only_those_who_ask(python, checkpoints):
    platforms = json.loads(python("-m", "polyport", "devices", "--json").stdout)["platforms"]
    backends = platforms["abacus"]["backends"]
    assert "AssertionError: no driver" in platforms["broken"]["reason"]
    assert "AssertionError: no driver" in backends["broken"]["reason"]
    assert "plugin API 0" in backends["outdated"]["reason"]
    assert "both take" in backends["sdpa"]["reason"]
    refused = python("-m", "polyport", "explain", checkpoints.folder(), "--backend", "broken", status=1)
    assert "Error: the backend 'broken' is not available" in refused.stderr
    assert "Passing over the platform broken" in refused.stderr
