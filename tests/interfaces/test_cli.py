"""The commands, as users type them."""

import io
import itertools
import json
import signal
import subprocess
import sys
from dataclasses import fields

import pytest
import typer
from llguidance import LLParserLimits

from polyport import LLM, SamplingParams, grammars
from polyport.cli import app
from polyport.engine.engine import Engine
from polyport.options import EngineOptions
from support.adapters import ALL_LINEAR, make_adapter
from support.tiny_models import expected_logprobs

GREEDY = ("--temperature", "0", "--max-tokens", "6", "--ignore-eos", "--device", "cpu")
ROWS = [
    {"id": "ü", "prompt": "Hello"},
    {"messages": [{"role": "user", "content": "안녕\u2028"}]},
    {"prompt_token_ids": [3]},
]


@pytest.fixture(scope="module")
def expected(checkpoints):
    with LLM(checkpoints.folder(), device="cpu") as llm:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        results = [llm.generate("Hello", params), llm.chat(ROWS[1]["messages"], params), llm.generate(ROWS[2], params)]
    return [result for [result] in results]


def test_help_imports_nothing_heavy():
    script = "import sys, polyport.cli; print(*{'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_every_argument_is_a_flag():
    flags = {flag for each in typer.main.get_command(app).commands["generate"].params for flag in each.opts}
    assert {f"--{each.name.replace('_', '-')}" for each in fields(EngineOptions) + fields(SamplingParams)} <= flags


def test_generate_prints_only_the_answer(polyport, checkpoints, expected):
    assert (
        polyport("generate", checkpoints.folder(), "--prompt", "Hello", *GREEDY) == expected[0].outputs[0].text + "\n"
    )


@pytest.mark.parametrize("saved", ["clean", "windows"])
def test_a_batch_keeps_its_order_and_its_fields(polyport, checkpoints, expected, tmp_path, saved):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    text = "\n".join(lines) + "\n" if saved == "clean" else "\ufeff" + "\r\n \r\n".join(lines)
    (tmp_path / "in").write_bytes(text.encode())
    command = ("generate", checkpoints.folder(), "--input", tmp_path / "in", *GREEDY)
    printed = polyport(*command)
    assert polyport(*command, "--output", tmp_path / "out") == ""
    assert (tmp_path / "out").read_text() == printed
    for row, result, line in zip(ROWS, expected, printed.splitlines(), strict=True):
        counts = {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": 6}
        assert json.loads(line).items() >= (row | counts | {"text": result.outputs[0].text}).items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{prompt}", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"prompt": "a", "messages": []}', "exactly one"),
        (b'{"prompt": "a", "temperature": 0}', "--temperature"),
        (b'{"prompt": "a", "text": "mine"}', "overwrite"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b"[" * 100_000, "recursion"),
        (b'{"prompt": "a", "multi_modal_data": {"image": "a.png"}}', "only text"),
        (b'{"prompt": ""}', "empty"),
        (b'{"messages": [{"role": "user"}]}', "content"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_row_is_named_before_any_work(polyport, checkpoints, tmp_path, line, message):
    (tmp_path / "in").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    (tmp_path / "out").write_text("earlier results")
    error = polyport(
        "generate", checkpoints.folder(), "--input", tmp_path / "in", "--output", tmp_path / "out", *GREEDY, fails=True
    )
    assert "line 3" in error
    assert message in error
    assert (tmp_path / "out").read_text() == "earlier results"


def test_the_input_is_never_overwritten(polyport, checkpoints, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a"}')
    assert "overwrite" in polyport("generate", "m", "--input", tmp_path / "in", "--output", tmp_path / "in", fails=True)


def test_several_answers_and_logprobs_come_as_json(polyport, checkpoints):
    flags = ("--n", 2, "--logprobs", 0, "--logit-bias", '{"9": 100}', "--stop-token-ids", 9, "--stop-token-ids", 8)
    rows = [
        json.loads(line)
        for line in polyport("generate", checkpoints.folder(), "--prompt", "a", *GREEDY, *flags).splitlines()
    ]
    assert [(row["token_ids"], list(row["logprobs"][0]), row["finish_reason"]) for row in rows] == [
        ([9], ["9"], "stop")
    ] * 2


def test_chat_remembers_until_it_is_cleared(polyport, checkpoints, monkeypatch):
    asked, stream = [], LLM.stream
    monkeypatch.setattr(
        LLM, "stream", lambda self, prompt, *rest: asked.append(prompt.text) or stream(self, prompt, *rest)
    )
    only_a = ("--logit-bias", '{"64": 100}')
    printed = polyport(
        "chat", checkpoints.folder(), "--system", "S", *GREEDY, *only_a, stdin="one\n\ntwo\n/clear\nthree\n"
    )
    assert printed == "aaaaaa\n" * 3
    plain = [text.replace("<|start|>", "").replace("<|end|>", " ") for text in asked]
    assert plain[1:] == ["system:S user:one assistant:aaaaaa user:two assistant:", "system:S user:three assistant:"]


@pytest.mark.parametrize(
    ("config", "flags", "greedy"), [({}, (), True), ({"do_sample": True}, (), False), ({}, ("--top-p", 1), False)]
)
def test_chat_is_greedy_unless_someone_asks_for_sampling(polyport, checkpoints, tmp_path, config, flags, greedy):
    folder = checkpoints.edited(tmp_path, file="generation_config.json", **config)
    command = ("chat", folder, "--prompt", "a", "--max-tokens", 20, "--ignore-eos", "--device", "cpu")
    assert (polyport(*command, *flags) == polyport(*command, "--temperature", 0)) == greedy


def test_a_model_cannot_steer_the_terminal(polyport, checkpoints):
    with LLM(checkpoints.folder(), device="cpu") as llm:
        [escape] = llm.get_tokenizer().encode("\x1b")
    printed = polyport(
        "chat", checkpoints.folder(), "--prompt", "a", *GREEDY, "--logit-bias", json.dumps({escape: 100})
    )
    assert printed == "\\x1b" * 6 + "\n"


def test_devices(polyport):
    cpu = json.loads(polyport("devices", "--json"))["platforms"]["cpu"]
    assert cpu["backends"]["cpu"]["available"]
    assert "lacks triton" in cpu["backends"]["triton"]["reason"]
    assert "cpu: available" in polyport("devices")


def test_explain_needs_no_weights(polyport, checkpoints, tmp_path):
    (tmp_path / "config.json").write_text((checkpoints.folder() / "config.json").read_text())
    table = json.loads(polyport("explain", tmp_path, "--device", "cpu", "--backend", "attention=sdpa", "--json"))
    assert {entry["backend"] for entry in table["bindings"] if "attention" in entry["ops"]} == {"sdpa"}
    assert "not cpu.DecodeAttention: takes only decode" in polyport("explain", tmp_path, "--device", "cpu")


def test_bench(polyport, checkpoints):
    workloads = [word for name in ("batch-16", "first-128", "start", "ops") for word in ("--workload", name)]
    report = json.loads(
        polyport("bench", checkpoints.folder(), "--device", "cpu", "--repeats", 2, "--json", *workloads)
    )
    assert [result["unit"] for result in report["results"][:4]] == ["s", "tokens/s", "ms", "us"]
    assert len(report["results"][1]["runs"]) == 2
    assert "too long" in polyport(
        "bench", checkpoints.folder(), "--device", "cpu", "--workload", "first-8k", fails=True
    )
    assert "offline" in polyport("bench", "8B", "--workload", "ofline", fails=True)


def test_an_error_ends_the_process_without_a_traceback():
    ended = subprocess.run(
        [sys.executable, "-m", "polyport", "chat", "m", "--top-p", "2"], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr == "Error: top_p must be a number above 0 and at most 1, not 2.0\n"


def test_adapters_are_chosen_by_flag_and_by_row(polyport, checkpoints, tmp_path):
    made = [
        make_adapter(checkpoints.reference(), tmp_path / name, seed, **ALL_LINEAR) for seed, name in enumerate("ab")
    ]
    prompt, models = [5, 6, 7], [*(model for _, model in made), checkpoints.reference()]
    wanted = [int(expected_logprobs(model, prompt)[-1].argmax()) for model in models]
    file, flags = tmp_path / "rows.jsonl", [f"--lora={each.lora_name}={each.lora_path}" for each, _ in made]
    command = ["generate", checkpoints.folder(), "--input", file, "--temperature", 0, "--max-tokens", 1]

    def first_tokens(rows, *extra, **options):
        file.write_text("\n".join(json.dumps({"prompt_token_ids": prompt} | row) for row in rows))
        printed = polyport(*command, *extra, **options)
        return printed if options else [json.loads(line)["token_ids"][0] for line in printed.splitlines()]

    assert len(set(wanted)) > 1
    assert first_tokens([{"lora": name} for name in ("a", "b", None)], *flags) == wanted
    assert first_tokens([{}, {"lora": None}], flags[1]) == wanted[1:]
    assert "line 1: lora must be one of a, b" in first_tokens([{}], *flags, fails=True)
    assert "NAME=PATH" in first_tokens([{}], "--lora", "a", fails=True)
    chat = ["chat", checkpoints.folder(), "--prompt", "x", "--max-tokens", 12]
    assert polyport(*chat, flags[0]) != polyport(*chat)


def test_generate_reports_how_many_drafts_were_right(polyport, checkpoints, monkeypatch):
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    speculation = '{"method": "ngram", "prompt_lookup_min": 1}'
    flags = ["--prompt", "abcabc" * 9, "--max-tokens", 60, "--ignore-eos", "--temperature", 0]
    polyport("generate", checkpoints.folder(), *flags, "--speculative-config", speculation)
    assert "drafts were accepted" in errors.getvalue()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_an_interrupted_batch_keeps_all_that_had_finished(polyport, checkpoints, tmp_path, monkeypatch, sent):
    """A longer prompt leaves less room, so its answer ends sooner."""
    rows = [{"id": room, "prompt_token_ids": [5] * (64 - room)} for room in (2, 50, 3, 60)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    steps, step = itertools.count(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: signal.raise_signal(sent) if next(steps) == 20 else step(self))
    files = "--input", tmp_path / "in", "--output", tmp_path / "out"
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    polyport("generate", checkpoints.folder(), *files, "--max-model-len", 64, "--ignore-eos", *GREEDY[-2:], fails=True)
    signal.signal(signal.SIGINT, usual)
    written = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [(row["id"], row["completion_tokens"]) for row in written] == [(2, 2), (3, 3)]


def test_an_answer_that_fails_fails_the_command(polyport, checkpoints, monkeypatch):
    monkeypatch.setattr(grammars, "LLParserLimits", lambda **given: LLParserLimits(max_lexer_states=20, **given))
    flags = "--prompt", "a", "--device", "cpu", "--structured-outputs", '{"regex": "[a-y]{90}"}'
    assert "the grammar failed" in polyport("generate", checkpoints.folder(), *flags, fails=True, quietly=False)


@pytest.mark.parametrize("flags", [(), ("--logprobs", 0)], ids=["text", "json"])
@pytest.mark.parametrize("control", ["\x1b]0;title\x07", "\x9b2J", "\r\x08\x7f"], ids=ascii)
def test_generate_cannot_steer_the_terminal(polyport, checkpoints, monkeypatch, flags, control):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    forced = "--structured-outputs", json.dumps({"choice": [f"a{control}b"]})
    printed = polyport("generate", checkpoints.folder(), "--prompt", "a", "--device", "cpu", *forced, *flags)
    assert printed.removesuffix("\n").isprintable() and "a\\" in printed
