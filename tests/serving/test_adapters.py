"""Adapters in the server, and a short soak that changes them. PEFT gives the expected values."""

import pytest

from support.adapters import ALL_LINEAR, make_adapter
from support.servers import serving
from support.soak import Soak, make_adapters
from support.tiny_models import VOCABULARY, byte_tokenizer, expected_logprobs

PROMPT = list(range(40))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(checkpoints, root):
    base = checkpoints.reference()
    outside = make_adapter(base, root / "outside", 9, **ALL_LINEAR)[1]
    return {"model": base, "fixed": outside, **make_adapters(base, root / "inside")}


@pytest.fixture(scope="module")
def server(checkpoints, root, models):
    flags = (f"--lora=fixed={root}/outside", f"--lora-dir={root}/inside", "--max-loras=2", "--max-queue-length=48")
    with serving(checkpoints.folder(), *flags, "--kv-cache-memory-bytes=1000000") as server:
        yield server


def load(server, name, path, **more):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def assert_serves(server, name, model, prompt=PROMPT):
    result = server.complete(model=name, prompt=prompt, max_tokens=1, logprobs=0).json()
    expected = expected_logprobs(model, prompt)[-1].max().item()
    assert (result["model"], result["choices"][0]["logprobs"]["token_logprobs"]) == (
        name,
        [pytest.approx(expected, abs=2e-4)],
    )


def test_model_chooses_the_adapter(server, models, root):
    assert load(server, "own", "first").status_code == 200
    assert [(each.id, each.parent) for each in server.openai.models.list()] == [
        ("model", None),
        ("fixed", "model"),
        ("own", "model"),
    ]
    for name, expected in {"model": "model", "fixed": "fixed", "own": "first"}.items():
        assert_serves(server, name, models[expected])
    assert [
        load(server, "own", "second").status_code,
        load(server, "model", "second", load_inplace=True).status_code,
    ] == [400, 400]
    assert load(server, "own", root / "inside/second", load_inplace=True).status_code == 200
    assert_serves(server, "own", models["second"])
    assert [unload(server, name).status_code for name in ("own", "own", "model")] == [200, 404, 404]
    assert server.complete(model="own").status_code == 404


def test_an_adapter_with_its_own_tokens(server, checkpoints, root):
    _, model = make_adapter(checkpoints.reference(), root / "inside/wide", 5, tokens=VOCABULARY + 2, **ALL_LINEAR)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<d>"])
    tokenizer.save_pretrained(root / "inside/wide")
    assert load(server, "wide", "wide").status_code == 200
    assert server.http.post("/tokenize", json={"model": "wide", "prompt": "<d>"}).json()["tokens"] == [261]
    assert_serves(server, "wide", model, [261, 5])
    [choice] = server.complete(model="wide", logit_bias={"260": 100}, max_tokens=2, logprobs=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("<c><c>", ["<c>", "<c>"])
    assert server.complete(model="wide", structured_outputs={"choice": ["no"]}).json()["choices"][0]["text"] == "no"
    assert server.complete(prompt=[261]).status_code == 400


def test_only_sound_adapters_inside_the_folder_load(server, checkpoints, root):
    (root / "inside/link").symlink_to(root / "outside")
    (linked := root / "inside/linked").mkdir()
    for file in (root / "outside").iterdir():
        (linked / file.name).symlink_to(file)
    for path in ("../outside", root / "outside", "link", "linked", "missing", "a\0", "a" * 999):
        response = load(server, "bad", path)
        assert (response.status_code, "inside --lora-dir" in response.text) == (400, True)
    make_adapter(checkpoints.reference("llama-biased"), root / "inside/misfit", **ALL_LINEAR)
    assert "the base model needs" in load(server, "bad", "misfit").text
    assert server.complete(model="bad").status_code == 404


def test_a_short_soak(server, models):
    soak = Soak(server, connections=64)
    warm = soak.run(400)
    assert soak.run(400) < warm + 2**24
    assert {("_whole", 200), ("_adapted", 200), ("_changing", 200), ("_malformed", 400)} <= soak.outcomes.keys()
    assert sum(soak.outcomes.values()) == 800
