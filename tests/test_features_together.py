"""Random scenarios, each with random features on a random platform, against plain dense runs.

`--scenarios N --first-seed S` runs seeds S to S + N - 1, and `--device` moves them to a real chip. Neighbouring seeds
share an engine, whose pools are reset and littered between them. `-rP` shows what each engine went through.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import groupby

import pytest

from support import workers
from support.together.checks import check_scenario
from support.together.dense import family_named
from support.together.scenario import Scenario
from support.together.setups import PLACES, draw_setup, running

SEEDS_PER_ENGINE = 8
QUICK_SEEDS = [
    engine * SEEDS_PER_ENGINE + seed
    for engine, place in enumerate(PLACES[:14])
    for seed in range(SEEDS_PER_ENGINE if place == "cpu" else 2)
]


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        count, first, device = map(metafunc.config.getoption, ("--scenarios", "--first-seed", "--device"))
        seeds = range(first, first + count) if count else [first + seed for seed in QUICK_SEEDS]
        engines = [(draw_setup(n, device), list(own)) for n, own in groupby(seeds, lambda x: x // SEEDS_PER_ENGINE)]
        names = [f"{own[0]}-{setup.place}-{setup.family}" for setup, own in engines]
        metafunc.parametrize(("setup", "seeds"), engines, ids=names)


@pytest.fixture(scope="module", autouse=True)
def _no_workers_left():
    yield
    workers.end_all()


def test_scenarios(checkpoints, setup, seeds, request):
    @contextmanager
    def blaming(seed):
        try:
            yield
        except Exception as error:
            flags = f"--device {request.config.getoption('--device')} --scenarios 1 --first-seed {seed}"
            if not hasattr(error, "__notes__"):
                error.add_note(f"{setup}\nTo repeat: pytest tests/test_features_together.py {flags}")
            raise

    family, played = family_named(checkpoints, setup.family, "quantization" in setup.options), {}
    if setup.options.get("enable_lora"):
        assert family.adapters  # made outside the emulation
    with blaming(seeds[0]), running(setup, family.folder, checkpoints.root / "verdicts") as llm:
        for seed in seeds:
            with blaming(seed):
                played[seed] = Scenario(seed, llm, family, is_brief=setup.place == "interpreted").play()
    for seed, scenario in played.items():
        with blaming(seed):
            check_scenario(scenario, family, llm.options)
    tally = sum((each.tally for each in played.values()), Counter())
    print(f"{len(seeds)} scenarios: {dict(tally)}")
    assert tally["tokens"]
