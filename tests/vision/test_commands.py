"""Images on the command line."""

import io
import json
import sys

import pytest

from polyport import LLM, SamplingParams
from polyport.cli import main
from support.tiny_vision import data_url, encoded, noise, vision_checkpoint, with_images

IMAGES = [noise(30, 20, 1), noise(9, 30, 2)]
GREEDY = SamplingParams(temperature=0, max_tokens=5, logit_bias=dict.fromkeys(range(64, 272), -100))


def asking(text, images):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


@pytest.fixture
def polyport(checkpoints, monkeypatch, capsys, tmp_path):
    """Returns stdout, or the message that the process would end with."""
    monkeypatch.chdir(tmp_path)
    for index, image in enumerate(IMAGES):
        image.save(f"{index}.png")

    def run(command, *arguments, stdin=""):
        flags = (
            "--device",
            "cpu",
            "--temperature",
            "0",
            "--max-tokens",
            "5",
            "--logit-bias",
            json.dumps(GREEDY.logit_bias),
        )
        monkeypatch.setattr(
            sys, "argv", ["polyport", command, str(vision_checkpoint(checkpoints).folder), *flags, *arguments]
        )
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def llm(checkpoints):
    with LLM(vision_checkpoint(checkpoints).folder, device="cpu") as llm:
        yield llm


def test_chat_shows_the_images_with_the_first_message(polyport, llm):
    first = llm.chat([asking("What?", IMAGES)], GREEDY)[0].outputs[0].text
    history = [asking("What?", IMAGES), {"role": "assistant", "content": first}, asking("Why?", [])]
    second = llm.chat(history, GREEDY)[0].outputs[0].text
    flags = "--image", "0.png", "--image", "1.png"
    assert polyport("chat", *flags, "--prompt", "What?") == f"{first}\n"
    assert polyport("chat", *flags, stdin="What?\nWhy?\n/clear\nWhat?\n") == f"{first}\n{second}\n{first}\n"


def test_chat_names_a_bad_image(polyport, tmp_path):
    (tmp_path / "cut.png").write_bytes(encoded(IMAGES[0])[:300])
    assert "cut.png: the image is damaged" in polyport("chat", "--image", "0.png", "--image", "cut.png")
    assert "No such file" in polyport("chat", "--image", "absent.png")


def test_batch_files(polyport, llm, tmp_path):
    rows = [with_images("<image> is", "0.png"), {"messages": [asking("What?", IMAGES)]}]
    expected = llm.generate(with_images("<image> is", IMAGES[0]), GREEDY) + llm.chat(rows[1]["messages"], GREEDY)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = map(json.loads, polyport("generate", "--input", "rows.jsonl").splitlines())
    assert [(row["text"], row["prompt_tokens"]) for row in found] == [
        (each.outputs[0].text, len(each.prompt_token_ids)) for each in expected
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[1] | {"multi_modal_data": {"image": "0.png"}}))
    assert "line 1: messages hold their images" in polyport("generate", "--input", "rows.jsonl")
