"""Vision models over several processes, against transformers."""

import pytest

from polyport import LLM, SamplingParams
from support.tiny_models import assert_logprobs_match
from support.tiny_vision import IMAGE_ID, noise, vision_checkpoint, with_images

pytestmark = pytest.mark.usefixtures("reused_workers")
WIDE, TALL, SMALL = noise(70, 41, 1), noise(25, 90, 2), noise(9, 7, 3)
REQUESTS = [("Is (<image>) larger than (<image>)?", [WIDE, TALL]), ("Only text.", []), ("<image>", [SMALL])]
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "dummy heads": {"tensor_parallel_size": 4},
    "by images": {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"},
    "ulysses": {"ulysses_sequence_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "replicas": {"data_parallel_size": 2},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["smolvlm", "qwen3.5"])
def test_logprobs(checkpoints, family, layout):
    checkpoint = vision_checkpoint(checkpoints, family)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, logit_bias={IMAGE_ID: -100}, ignore_eos=True)
    with LLM(checkpoint.folder, device="cpu", max_num_batched_tokens=37, max_num_seqs=4, **LAYOUTS[layout]) as llm:
        results = llm.generate([with_images(*request) for request in REQUESTS], params)
    for request, result in zip(REQUESTS, results, strict=True):
        assert_logprobs_match(checkpoint.seeing(*request), result, 3e-4)
