"""Real weights."""

import json

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from polyport import LLM, SamplingParams
from polyport.checkpoint.files import ModelFiles
from support.tiny_models import assert_logprobs_match

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_float32_logprobs(tmp_path):
    """With three tiles where the checkpoint's settings would make nine, which take two cores too long."""
    files = ModelFiles(MODEL)
    files.weight_files()
    for file in files.folder.iterdir():
        if file.name != "preprocessor_config.json":
            (tmp_path / file.name).symlink_to(file)
    settings = files.read_json("preprocessor_config.json") | {"size": {"longest_edge": 1024}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.new("RGB", (700, 300), "white")
    ImageDraw.Draw(image).ellipse((60, 40, 280, 260), "red")
    question = {"type": "text", "text": "What colour is the circle?"}
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, question]}]
    with LLM(tmp_path, device="cpu", dtype="float32", max_num_batched_tokens=100) as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=10, logprobs=3))
    assert "red" in result.outputs[0].text.lower()

    processor = AutoProcessor.from_pretrained(tmp_path, backend="pil")
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert inputs["input_ids"].tolist() == [result.prompt_token_ids]
    reference = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    assert_logprobs_match(lambda tokens: reference(tokens, pixel_values=inputs["pixel_values"]), result, 1e-3)
