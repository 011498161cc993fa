"""Limits, careless clients and the server's end, on a tiny model."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.servers import KEY, events, eventually, has_ended, raw_request, serving
from support.tiny_models import byte_tokenizer

BYTES = byte_tokenizer()
CONTEXT = 2**17
ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
FLAGS = ("--max-queue-length=48", "--max-body-bytes=300000", "--max-num-seqs=32", "--shutdown-timeout=3")


@pytest.fixture(scope="module")
def folder(checkpoints, tmp_path_factory):
    """Its end ids are 256 and 7, and the tokenizer knows only the first. By default it is greedy."""
    folder = checkpoints.edited(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 7], "do_sample": False}))
    return folder


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "stderr"


@pytest.fixture(scope="module")
def server(folder, log):
    with log.open("w") as file, serving(folder, *FLAGS, f"--kv-cache-memory-bytes={2**27}", stderr=file) as server:
        yield server
    assert server.process.returncode == 0
    assert log.read_text() == ""  # no prompts, and no tracebacks


def forced(server, text, stream, **body):
    response = server.complete(max_tokens=99, structured_outputs={"choice": [text]}, stream=stream, **body)
    choices = [each["choices"][0] for each in (events(response.text) if stream else [response.json()])]
    return "".join(each["text"] for each in choices), choices[-1]["finish_reason"]


@pytest.mark.parametrize("stream", [False, True])
def test_text_is_exact(server, stream):
    assert forced(server, "go END and on", stream, stop=" END") == ("go", "stop")
    assert forced(server, "한🙂\u2028\x85\r\n\ndata: x", stream) == ("한🙂\u2028\x85\r\n\ndata: x", "stop")
    server.wait_until_idle()


def test_the_models_file_gives_the_defaults(server):
    assert (
        server.complete(temperature=None, n=2).json()["choices"][1]["text"]
        == server.complete().json()["choices"][0]["text"]
    )
    [choice] = server.complete(logit_bias={"7": 100}, return_token_ids=True).json()["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([7], "", "stop")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *(({name: value}, name) for name, value in {
            "n": 129, "temperature": -1, "top_p": "high", "logprobs": 21, "stop": ["a"] * 65, "max_tokens": -1,
            "best_of": 2, "suffix": "a", "guided_json": {}, "logit_bias": {"a": 1}, "prompt": [], "stream": 1,
            "seed": 2**70, "structured_outputs": {"xml": "a"}, "response_format": {"type": "json_schema"},
        }.items()),
        ({"stop": "a" * 1025}, "1024"),
        ({"prompt": ["a", "b"], "n": 25}, "50 answers"),
        ({"prompt": [[1], [999]]}, "request 1: token id 999"),
        ({"prompt": [1, "a"]}, "token id 'a'"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a" * CONTEXT}, "context_length_exceeded"),
        ({"structured_outputs": {"json": {"const": "a" * 2**17}}}, "limit is 131072"),
        ({"structured_outputs": {"regex": "("}, "stream": True}, "cannot be used"),
        (CHAT | {"chat_template": "a"}, "chat_template"),
        (CHAT | {"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
        (CHAT | {"messages": [{"role": "user"}]}, "content"),
        (CHAT | {"messages": [{"role": ["user"], "content": "a"}]}, "role"),
        (CHAT | {"messages": [{"role": "assistant", "tool_calls": 1}]}, "tool_calls"),
        (CHAT | {"tool_choice": "required"}, "tool_choice"),
        (CHAT | {"tools": [{"type": "function", "function": {"name": "a"}}]}, "no place for tools"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"max_tokens": 0}, "max_tokens"),
        (CHAT | {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT | {"modalities": ["audio"]}, "modalities"),
    ],
    ids=lambda value: json.dumps(value)[-30:],
)  # fmt: skip
def test_a_bad_request_is_named(server, body, message):
    response = server.http.post("/v1/chat/completions", json=body) if "messages" in body else server.complete(**body)
    assert (response.status_code, message in response.text) == (400, True), response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_what_changes_nothing_is_accepted(server):
    extras = {
        "user": "me",
        "best_of": 1,
        "suffix": None,
        "anything": None,
        "stop": [],
        "response_format": {"type": "text"},
    }
    with_mark = json.dumps({"prompt": "Hi", "max_tokens": 4} | extras).encode("utf-8-sig")
    assert (
        server.http.post("/v1/completions", content=with_mark).json()["choices"] == server.complete().json()["choices"]
    )


def test_a_grammar_cannot_overflow_the_engines_stack(server):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(3900)} | {"3900": {"type": "null"}}
    response = server.complete(max_tokens=9, structured_outputs={"json": {"$ref": "#/$defs/0", "$defs": chain}})
    assert response.json()["choices"][0]["text"] == "null"


def test_the_key_guards_everything_but_health(server):
    assert server.url.startswith("http://127.0.0.1:")
    for header in ({}, {"authorization": "Bearer é".encode()}, {"authorization": f"Basic {KEY}"}):
        with httpx.Client(base_url=server.url, headers=header, trust_env=False) as http:
            paths = ("/health", "/metrics", "/explain", "/v1/models", "/tokenize", "/health/", "/nothing")
            assert [http.get(path).status_code for path in paths] == [200] + [401] * 6
    assert [server.http.get(path).json()["error"]["message"] for path in ("/docs", "/tokenize")] == [
        "Not Found",
        "Method Not Allowed",
    ]
    from_a_page = {"origin": "null", "content-type": "text/plain"}
    assert server.http.post("/tokenize", content='{"prompt": "a"}', headers=from_a_page).status_code == 400


def test_a_large_body_is_refused_before_it_has_come(server):
    with server.connect() as connection:
        connection.sendall(raw_request("/v1/completions", b"{", length=10**12))
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert server.http.post("/v1/completions", content=(b" " * 2**16 for _ in range(5))).status_code == 413


def test_tokens_and_the_binding_table(server):
    tokenized = server.http.post("/tokenize", json={"prompt": "Hé"}).json()
    assert (tokenized["tokens"], tokenized["count"], tokenized["max_model_len"]) == (BYTES.encode("Hé"), 3, CONTEXT)
    tokens = server.http.post("/tokenize", json=CHAT).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {
        "prompt": "<|start|>user:Hi<|end|><|start|>assistant:"
    }
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert ["token_mask"] in [entry["ops"] for entry in server.http.get("/explain").json()["bindings"]]


def test_metrics_count_what_was_served(server):
    names = ("prompt_tokens_total", "prefix_cache_hit_tokens_total", "generation_tokens_total",
             "time_to_first_token_seconds_count", "time_per_output_token_seconds_count")  # fmt: skip
    server.wait_until_idle()
    before = list(map(server.metric, names))
    for _ in range(2):
        server.complete(prompt="m" * 40, ignore_eos=True)
    server.wait_until_idle()
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [80, 32, 8, 2, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_and_its_place(server, stream):
    with server.post_without_reading(**ENDLESS, n=48, stream=stream):
        server.wait_for(num_requests_running=32, num_requests_waiting=16)
        assert server.metric("kv_cache_usage_ratio") > 0
        refused = server.complete()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") < 16 * CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stalls_keeps_its_place_and_holds_up_nobody(server, stream):
    """Its answer is far larger than the sockets' buffers."""
    goal = server.metric("generation_tokens_total") + 32 * 500
    with server.post_without_reading(**ENDLESS | {"max_tokens": 500}, n=32, logprobs=20, stream=stream) as connection:
        server.wait_for(generation_tokens_total=goal, kv_cache_used_pages=0)
        assert server.complete().status_code == 200
        server.wait_for(queue_length=32)
        assert connection.makefile("rb").read().count(b'"finish_reason":"length"') == 32
    server.wait_until_idle()


def test_adapters_cannot_change_without_a_folder(server, tmp_path):
    loading = server.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(tmp_path)})
    unloading = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"})
    assert (loading.status_code, unloading.status_code) == (403, 403)


def test_sigterm_finishes_what_it_can_within_the_deadline(server):
    """The last use of this server."""
    engine = server.engine_process
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(server.complete, **ENDLESS, stream=True)
        server.wait_for(num_requests_running=1)
        engine.suspend()
        short = pool.submit(server.complete)
        server.wait_for(queue_length=2)
        server.process.terminate()
        engine.terminate()  # as a service manager does
        engine.resume()
        assert short.result().json()["usage"]["completion_tokens"] == 4
        assert "shut down" in events(endless.result().text)[-1]["error"]["message"]
    assert server.process.wait(30) == 0
    assert has_ended(engine)


def test_if_the_engine_dies_clients_hear_and_the_server_fails(folder):
    flags = (
        "--max-model-len=99999",
        "--max-num-seqs=2",
        '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}',
    )
    with serving(folder, *flags, stderr=subprocess.PIPE) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.complete, **ENDLESS, stream=flag) for flag in (False, True))
        server.wait_for(num_requests_running=2)
        eventually(lambda: 0 < server.metric("accepted_draft_tokens_total") <= server.metric("draft_tokens_total"))
        server.engine_process.send_signal(signal.SIGKILL)
        assert (whole.result().status_code, whole.result().json()["error"]["type"]) == (503, "server_error")
        assert "died" in events(streamed.result().text)[-1]["error"]["message"]
        assert server.process.wait(30) == 1
        assert server.process.stderr.read() == "Error: the engine's process has died (Killed)\n"


def test_help_imports_nothing_heavy():
    code = "import sys, polyport.cli; print({'torch', 'fastapi', 'uvicorn', 'llguidance', 'httpx'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
