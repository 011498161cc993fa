"""The docs' examples run, and their links lead somewhere."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from polyport import SamplingParams
from polyport.options import EngineOptions

ROOT = Path(__file__).parents[2]
PAGES = {str(page.relative_to(ROOT)): page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
EXAMPLES = {
    f"{name}-{index}": code
    for name, page in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if not re.match(r"# \S+\.py\n", code)  # a plugin's file, which test_plugins.py installs
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, capsys):
    defined = {}
    exec(EXAMPLES[name], defined)
    if "TestMine" in defined:
        defined["TestMine"]().test_accepts_what_is_expected()
    else:
        assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text())
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_every_option_is_documented():
    documented = set(re.findall(r"`(\w+)`", PAGES["docs/usage.md"].read_text()))
    assert {each.name for each in fields(EngineOptions) + fields(SamplingParams) if each.metadata["help"]} <= documented
