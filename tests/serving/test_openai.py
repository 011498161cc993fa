"""OpenAI's own client against real servers with real models. transformers gives the expected values."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import openai
import pydantic
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.chat_templates import chat_template
from support.servers import events, serving
from support.tiny_models import expected_logprobs

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = chat_template("Hermes")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "model", "temperature": 0, "max_tokens": 12}
SMALL = ("--max-model-len=2048", "--max-num-seqs=4", f"--max-body-bytes={2**17}")


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_wet: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    with serving(TEXT_MODEL, "--dtype=float32", f"--chat-template={template}", *SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(
        TEXT_MODEL
    )


def test_chat_is_what_transformers_says(server, reference):
    model, tokenizer = reference
    prompt = tokenizer.apply_chat_template(QUESTION, chat_template=TEMPLATE, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0].tolist()
    expected, answer = expected_logprobs(model, tokens)[len(prompt) - 1 : -1], tokens[len(prompt) :]
    asked = GREEDY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 3}

    whole = server.openai.chat.completions.create(**asked)
    *chunks, last = server.openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    [choice], deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    text = tokenizer.decode(answer, skip_special_tokens=True)
    assert choice.message.content == "".join(each.delta.content or "" for each in deltas) == text
    assert "Paris" in text
    assert (deltas[0].delta.role, last.choices, deltas[-1].finish_reason) == ("assistant", [], choice.finish_reason)
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(answer))
    for entries in (choice.logprobs.content, [entry for each in deltas for entry in each.logprobs.content]):
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == tokenizer.decode(answer)
        found = torch.tensor([[rival.logprob for rival in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(found, expected.topk(3).values, atol=2e-3, rtol=0)


def test_echo_scores_the_prompts(server, reference):
    model, tokenizer = reference
    texts = ["The capital of 한국 is Seoul", "One, two"]
    prompts = [tokenizer.encode(text) for text in texts]
    for given, most in ((prompts, 1), (texts, 0)):
        result = server.openai.completions.with_raw_response.create(
            model="model", prompt=given, echo=True, logprobs=1, max_tokens=most, temperature=0
        ).http_response.json()  # OpenAI's schema forgets the null that OpenAI sends for the first token
        assert result["usage"]["completion_tokens"] == 2 * most
        for choice, text, prompt in zip(result["choices"], texts, prompts, strict=True):
            scores, expected = choice["logprobs"], expected_logprobs(model, prompt)
            wanted = [*expected[range(len(prompt) - 1), prompt[1:]].tolist(), expected[-1].max().item()]
            assert scores["token_logprobs"] == pytest.approx([None, *wanted[: len(prompt) - 1 + most]], abs=2e-3)
            assert max(scores["top_logprobs"][1].values()) == pytest.approx(expected[0].max().item(), abs=2e-3)
            assert choice["text"] == text + tokenizer.decode([expected[-1].argmax()] * most)
            assert choice["text"][scores["text_offset"][-1] :] == scores["tokens"][-1]


def test_stop_strings_seeds_and_n(server):
    create, asked = server.openai.completions.create, {"model": "model", "prompt": "1, 2, 3,", "max_tokens": 20}
    [choice] = create(**asked, temperature=0, stop=[", 7"]).choices
    assert (choice.text, choice.finish_reason) == (" 4, 5, 6", "stop")
    sampled = asked | {"temperature": 1.5, "seed": 3, "n": 3, "max_tokens": 6}
    texts, streamed = [choice.text for choice in create(**sampled).choices], [""] * 3
    for chunk in events(server.complete(**sampled, stream=True).text):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == texts
    assert len(set(texts)) > 1
    lenient = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert (
        "".join(
            each.choices[0].text for each in lenient.completions.create(**asked, temperature=0, stop=", 7", stream=True)
        )
        == " 4, 5, 6"
    )


def test_cached_tokens_salts_and_template_variables(server):
    def usage(**extra):
        messages = [{"role": "developer", "content": "Be brief. " * 12}, *QUESTION]
        create = server.openai.chat.completions.create
        return create(model="model", messages=messages, max_completion_tokens=1, extra_body=extra).usage

    used = [usage(cache_salt=salt) for salt in "aab"]
    assert [each.prompt_tokens_details.cached_tokens for each in used] == [0, (used[0].prompt_tokens - 1) // 16 * 16, 0]
    assert used[0].completion_tokens == 1
    assert usage(chat_template_kwargs={"suffix": " please"}).prompt_tokens == used[0].prompt_tokens + 2


def test_structured_output_and_tools(server):
    chat, asked = server.openai.chat.completions, GREEDY | {"messages": QUESTION, "max_tokens": 60}
    assert chat.parse(**asked, response_format=Weather).choices[0].message.parsed.city == "Paris"
    chosen = chat.create(**asked, extra_body={"structured_outputs": {"choice": ["Rome", "Paris"]}})
    assert chosen.choices[0].message.content == "Paris"

    asked |= {
        "tools": [openai.pydantic_function_tool(Weather)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    [choice] = chat.parse(**asked).choices
    with chat.stream(**asked) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Weather)
    assert streamed.function.arguments == call.function.arguments
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert chat.create(**GREEDY, messages=messages).usage.prompt_tokens > 40


def test_models_and_errors(server):
    assert [each.id for each in server.openai.models.list()] == [server.openai.models.retrieve("model").id] == ["model"]
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.chat.completions.create(model="other", messages=QUESTION)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="web_search_options"):
        server.openai.chat.completions.create(model="model", messages=QUESTION, web_search_options={})


def picture(colour):
    Image.new("RGB", (512, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "again": 302, "missing": 404}.get(kind, 200))
        self.send_header("location", self.path if kind == "again" else rest)
        self.end_headers()
        self.wfile.write(picture(rest) if kind == "image" else bytes(2**17 + 1) * (kind == "huge"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for each in servers:
        each.paths, each.name = [], f"127.0.0.1:{each.server_port}"
        threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


def test_images_come_only_as_data_or_from_listed_hosts(hosts, tmp_path):
    listed, other = hosts
    (tmp_path / "red.png").write_bytes(picture("red"))
    with serving(VISION_MODEL, f"--allowed-media-domains={listed.name}", *SMALL) as server:

        def ask(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What color is this?"}]
            result = server.openai.chat.completions.create(**GREEDY, messages=[{"role": "user", "content": parts}])
            return result.choices[0].message.content.lower()

        assert "red" in ask("data:image/png;base64," + base64.b64encode(picture("red")).decode())
        assert "blue" in ask(f"http://{listed.name}/to//image/blue")
        for url, message in {
            f"http://{other.name}/image/red": "not fetched from",
            f"http://{listed.name}/to/http://{other.name}/image/red": "not fetched from",
            f"http://{listed.name}@{other.name}/image/red": "not fetched from",
            f"http://{listed.name}/again/": "redirects",
            f"http://{listed.name}/missing/": "404",
            f"http://{listed.name}/huge/": "too large",
            (tmp_path / "red.png").as_uri(): "must be a data",
            str(tmp_path / "red.png"): "must be a data",
            "data:image/png;base64,AAAA": "damaged",
        }.items():
            with pytest.raises(openai.APIStatusError, match=message) as caught:
                ask(url)
            assert caught.value.status_code == (413 if "huge" in url else 400)
        assert other.paths == []
        thin = {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(picture("red")).decode()},
        }
        response = server.http.post(
            "/v1/chat/completions", content=json.dumps({"messages": [{"role": "user", "content": [thin] * 65}]})
        )
        assert (response.status_code, "limit is 64" in response.text) == (400, True)
