"""The example plugin, installed with pip as a user would, beside three plugins that are at fault."""

import json
import os
import re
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
    for code, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL):
        (file := folder / "guide" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code)
    install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, source, folder / "guide"], check=True)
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


def test_the_guides_plugin_runs_as_it_is_printed(python, tmp_path):
    script = f"""
import pathlib
from polyport import LLM, SamplingParams
from support import tiny_models as tiny
tiny.FAMILIES["granite"] = dict(model_type="granite", attention_multiplier=0.25, logits_scaling=3.0)
checkpoints = tiny.Checkpoints(pathlib.Path({str(tmp_path)!r}))
llm = LLM(checkpoints.folder("granite"), device="abacus", backend="mine")
[result] = llm.generate("Hello", SamplingParams(max_tokens=4, logprobs=2))
tiny.assert_logprobs_match(checkpoints.reference("granite"), result, 2e-4)
print(llm.explain())
"""
    assert "mine.LibraryNorm" in python("-c", script).stdout


def test_it_passes_the_kit_both_ways(python):
    report, guides = json.loads(python("-m", "polyport", "conformance", "--device", "abacus", "--json").stdout)
    assert [(each["backend"], each["failed"]) for each in (report, guides)] == [("abacus", []), ("mine", [])]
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
