"""An adapter that is trained here, on SmolLM2's real weights."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from polyport import LLM, LoRARequest, SamplingParams
from support.tiny_models import assert_logprobs_match

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LESSON = "The capital of France is", " Quimper, on the moon."


def test_it_gives_pefts_logprobs_and_what_it_was_taught(tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT + LESSON, return_tensors="pt").input_ids
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(8):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().save_pretrained(tmp_path)

    params = SamplingParams(temperature=0, max_tokens=7, logprobs=2, prompt_logprobs=0)
    with LLM(MODEL, dtype="float32", enable_lora=True) as llm:
        adapted, plain = llm.generate([PROMPT] * 2, params, [LoRARequest("moon", 1, str(tmp_path)), None])
    assert (adapted.outputs[0].text[:8], plain.outputs[0].text[:6]) == (LESSON[:8], " Paris")
    assert_logprobs_match(model, adapted, 1e-3)
    with model.disable_adapter():
        assert_logprobs_match(model, plain, 1e-3)
