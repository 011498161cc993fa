"""What drafts cost and what they gain: `python benchmarks/drafts.py HuggingFaceTB/SmolLM2-135M-Instruct`.

The cost of a verify step needs no real weights and no tokenizer. N-gram lookup is timed only with both.
Runs with and without drafts take turns on one engine, so that a machine whose speed drifts treats them alike.
"""

import argparse
import random
import statistics
import time

from polyport import LLM, SamplingParams
from polyport.bench.shapes import resolve_shape
from polyport.engine.answer import Answer
from polyport.engine.drafts import Drafter

CODE = '''def load_orders(path):
    """Read the orders of one day from a file, and leave out those that were cancelled."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            fields = line.strip().split(",")
            if len(fields) != 4:
                raise ValueError(f"line {number} should have four fields, but has {len(fields)}")
            customer, product, quantity, status = fields
            if status != "cancelled":
                orders.append({"customer": customer, "product": product, "quantity": int(quantity)})
    return orders


def total_by_product(orders):
    """Add up the quantities, with the product that sold best first."""
    totals = {}
    for order in orders:
        totals[order["product"]] = totals.get(order["product"], 0) + order["quantity"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
'''
LETTER = """Dear Mrs. Alvarez,

Thank you for your letter of the third of March. We are sorry to hear that the table arrived with a scratch along one \
edge, and that two of the chairs were missing their screws. A replacement will leave our workshop on Monday, and the \
driver will take the damaged table away at no cost to you. The screws were posted this morning, together with a small \
tin of wax for the surface. If Monday does not suit you, please call the shop before noon on Saturday, and we will \
gladly arrange another day.

Yours sincerely,
Peter Lindqvist"""
PROMPTS = {
    "edit code": f"Rename the function load_orders to read_orders, and write out all the code.\n\n```python\n{CODE}```",
    "edit a letter": f"{LETTER}\n\nRewrite the letter above word for word, but change Monday to Tuesday.",
    "explain": "Why is the sky blue?",
    "tell a story": "Write a short story about a lighthouse keeper.",
}


class AlwaysWrong(Drafter):
    """A verify step costs the same whatever it accepts, and this way each one yields a token, as a plain step does."""

    def __init__(self, drafts: int, vocabulary: int) -> None:
        self._drafts, self._vocabulary = drafts, vocabulary

    def propose(self, answer: Answer) -> list[int]:
        return random.choices(range(self._vocabulary), k=self._drafts)


def seconds_per_step(llm: LLM, drafter: Drafter | None, context: int, steps: int) -> float:
    llm.engine.drafter = drafter
    prompt = {"prompt_token_ids": random.choices(range(llm.vocabulary_size), k=context)}
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=steps + 8)
    # The first steps wait for the prompt, and the last have no room for drafts.
    marks = [(time.perf_counter(), len(update.outputs[0].token_ids)) for update in llm.stream(prompt, params)]
    (start, before), *_, (end, after) = (mark for mark in marks if 3 <= mark[1] <= 3 + steps)
    return (end - start) / (after - before)


def report_verify_cost(llm: LLM, context: int, steps: int, rounds: int) -> None:
    drafters = None, AlwaysWrong(3, llm.vocabulary_size)
    _, *times = ([seconds_per_step(llm, each, context, steps) for each in drafters] for _ in range(1 + rounds))
    plain, verify = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    ratio = statistics.median(second / first for first, second in times)
    print(f"context {context}: plain step {plain:.2f} ms, with three drafts {verify:.2f} ms, ratio {ratio:.3f}")


def report_lookup(llm: LLM, lookup: Drafter | None, name: str, rounds: int) -> None:
    """Whole requests, with their prompts."""
    messages, speeds = [{"role": "user", "content": PROMPTS[name]}], []
    for drafter in (None, lookup) * (1 + rounds):
        llm.engine.drafter, start = drafter, time.perf_counter()
        [output] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=256), use_tqdm=False)[0].outputs
        speeds.append(len(output.token_ids) / (time.perf_counter() - start))
    plain, drafted = speeds[2::2], speeds[3::2]
    ratio = statistics.median(second / first for first, second in zip(plain, drafted, strict=True))
    print(
        f"{name}: {statistics.median(plain):.0f} tokens/s, with lookup {statistics.median(drafted):.0f}, "
        f"ratio {ratio:.3f}; {output.num_accepted_tokens} of {output.num_draft_tokens} drafts were right, "
        f"in {len(output.token_ids)} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder, or a shape that `polyport bench` knows")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--num-speculative-tokens", type=int, help="for lookup; at least 3")
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 1024])
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    drafts = {"num_speculative_tokens": max(asked.num_speculative_tokens, 3)} if asked.num_speculative_tokens else {}
    options = {
        "device": asked.device,
        "load_format": asked.load_format,
        "speculative_config": {"method": "ngram", **drafts},
        "enable_prefix_caching": False,
        "max_num_seqs": 1,
    }
    with resolve_shape(asked.model, options) as (model, options), LLM(model, **options) as llm:
        lookup = llm.engine.drafter
        for context in asked.contexts:
            report_verify_cost(llm, context, asked.steps, asked.rounds)
        for name in PROMPTS if options["load_format"] != "dummy" else ():
            report_lookup(llm, lookup, name, asked.rounds)


if __name__ == "__main__":
    main()
