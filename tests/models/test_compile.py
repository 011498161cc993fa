"""A model runs under `torch.compile`."""

import pytest
import torch

from polyport import LLM, SamplingParams
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens


@pytest.mark.parametrize(("family", "whole"), [("llama", True), ("qwen3.5-moe", True), ("swiftkv", False)])
def test_no_graph_breaks_in_the_layers(checkpoints, family, whole):
    """SwiftKV's one break is between its layers, where the host picks the rows that go on."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum("polyport.chain" in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with LLM(checkpoints.folder(family), device="cpu", enforce_eager=True, max_num_batched_tokens=32) as llm:
        model = llm.engine._runner._model
        model.compile(backend=backend, fullgraph=whole, dynamic=True)
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=2)
        results = llm.generate(as_prompts(random_tokens(40, 0), random_tokens(7, 1)), params)
    assert graphs[0] >= 1 + len(model.layers)
    assert len(graphs) < 12, "it must not compile again for every step"
    for result in results:
        assert_logprobs_match(checkpoints.reference(family), result, 2e-4)
