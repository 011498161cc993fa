"""One engine's life for a while: requests arrive, abort and are preempted, and the pools are audited at each step."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from string import ascii_letters
from types import SimpleNamespace

import pytest
import torch

from polyport import RequestOutput, SamplingParams
from polyport.batch import SHARING_STEP
from polyport.engine.drafts import Drafter
from support.tiny_models import END
from support.tiny_vision import IMAGE, noise
from support.together.dense import Dense

IMAGES = [noise(40, 14, 1), noise(40, 14, 2), noise(9, 7, 3), noise(14, 30, 4)]
"""The first two give the same tokens."""
PATTERNS = ["[a-f]{3,12}x", "(ab|cd)+e[0-9]{4}", "yes|no|maybe"]
_MOST_STEPS = 5000


@dataclass
class Asked:
    text: str
    images: list
    params: SamplingParams
    dense: Dense
    salt: str | None = None
    more_tokens: tuple = ()
    """They follow the text, as an earlier answer does in a conversation."""
    answers: list = field(default_factory=list)
    result: RequestOutput | None = None
    is_aborted: bool = False


class Scenario(Drafter):
    """It is also the drafter. Random weights guess badly, so it often copies from an answer that has come further."""

    def __init__(self, seed, llm, family, is_brief):
        self._draw, self._llm, self._family = random.Random(seed), llm, family
        self._drafter, self._is_brief = llm.engine.drafter, is_brief
        self.max_len = llm.max_model_len
        self._longest = llm.max_model_len // (3 if is_brief else 1)
        self._stems = [self._draw_stem() for _ in range(self._draw.randint(1, 3))]
        self.asked, self.tally = [], Counter()
        self.guesses = []
        """The real drafter's, each with its request and the tokens before it."""

    def play(self):
        engine, draw = self._llm.engine, self._draw
        engine.reset()
        _litter(engine._runner._model)
        before, to_come = engine.statistics(), 3 if self._is_brief else draw.randint(4, 9)
        arrivals, aborts, preemptions = draw.choice([0.1, 0.3, 0.7, 1]), draw.choice([0, 0.04]), draw.choice([0, 0.1])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine, "drafter", self._drafter and self)
            if draw.random() < 0.6:  # a step stays in flight, as on a device that is slower than its host
                fence = self._llm.platform.fence
                patch.setattr(self._llm.platform, "fence", lambda: _late(fence()))
            for _ in range(_MOST_STEPS):
                while to_come and (engine.is_idle or draw.random() < arrivals):
                    self._submit(self._draw_request())
                    to_come -= 1
                if engine.is_idle:
                    break
                self._disturb(aborts, preemptions)
                engine.step()
                engine.scheduler.audit()
                self.tally["steps with shared prefixes"] += bool(engine._runner._prefixes._groups)
        assert engine.is_idle, "the engine is stuck"
        _assert_all_is_given_back(engine)
        after = engine.statistics()
        self.tally["preemptions"] += after.preemptions
        self.tally["accepted drafts"] += after.accepted_drafts - before.accepted_drafts
        return self

    def propose(self, answer):
        guess, known = self._drafter.propose(answer), len(answer.tokens)
        [own] = (each for each in self.asked if answer in each.answers)
        self.guesses.append((own, list(answer.tokens), guess))
        others = (other.tokens for each in self.asked for other in each.answers)
        ahead = max((tokens[known:] for tokens in others if tokens[:known] == answer.tokens), key=len)
        if not ahead or self._draw.random() < 0.2:
            return guess
        return [token if self._draw.random() < 0.85 else 7 for token in ahead[: self._draw.randint(1, 6)]]

    def _disturb(self, aborts, preemptions):
        engine, draw = self._llm.engine, self._draw
        unfinished = [each for each in self.asked if not each.result.finished]
        if unfinished and draw.random() < aborts:
            victim = draw.choice(unfinished)
            victim.is_aborted = True
            engine.abort(victim.answers[draw.randrange(len(victim.answers)) :])
        running = [answer for each in unfinished for answer in each.answers if answer.seat >= 0 and answer.decoding]
        # Other ranks would not hear of it, so theirs come only from the tight pool.
        if running and draw.random() < preemptions and not self._llm.options.is_parallel:
            engine.scheduler.preempt(draw.choice(running))

    def _submit(self, asked):
        intake = self._llm.intake.for_adapter(asked.dense.request)
        prompt = {"prompt_token_ids": [*self._family.tokenizer.encode(asked.text), *asked.more_tokens]}
        prompt |= {"cache_salt": asked.salt} if asked.salt else {}
        prompt |= {"multi_modal_data": {"image": asked.images}} if asked.images else {}
        request = intake.request(intake.prompts.read(prompt), intake.complete(asked.params))
        asked.answers = self._llm.answers(request, intake.tokenizer, streaming=self._draw.random() < 0.3)
        asked.result, asked.is_aborted = asked.answers[0].request, False
        self.asked.append(asked)
        self._llm.engine.add(asked.answers)

    def _draw_request(self):
        draw = self._draw
        if self.asked and draw.random() < 0.5:
            return self._vary(draw.choice(self.asked))
        text, images, dense = draw.choice(self._stems) if draw.random() < 0.8 else ("", [], self._draw_dense())
        return Asked(text + self._letters(draw.choice([1, 2, 9, 20])), images, self._draw_params(), dense)

    def _vary(self, earlier):
        """The same again, or with one change that the prefix cache must notice, or the conversation's next turn."""
        draw, answer = self._draw, earlier.result.outputs[0].token_ids
        match draw.choice(["same", "same", "salt", "adapter", "images", "turn"]):
            case "salt":
                return replace(earlier, salt=self._letters(1))
            case "adapter":
                return replace(earlier, dense=self._draw_dense())
            case "images":
                swap = {id(IMAGES[0]): IMAGES[1], id(IMAGES[1]): IMAGES[0]}
                return replace(earlier, images=[swap.get(id(each), each) for each in earlier.images])
            case "turn" if len(earlier.answers[0].tokens) + 4 < self._llm.max_model_len:
                more = (*earlier.more_tokens, *(token for token in answer if token < END), draw.randrange(END))
                return replace(earlier, more_tokens=more, params=self._draw_params())
        return replace(earlier)

    def _draw_stem(self):
        """What a group of requests shares. Its length is often just around the end of a page."""
        draw, page, room = self._draw, self._llm.engine.capacity.page_size, self._longest - 24
        images = draw.choices(IMAGES, k=draw.choice([0, 1, 1, 2])) if self._family.vision else []
        text = "".join(self._letters(draw.choice([1, 3, 14])) + IMAGE for _ in images)
        used = self._family.vision.inputs(text, images)["input_ids"].shape[1] if images else 0
        if used > room:
            return self._draw_stem()
        length = draw.choice([page * draw.randint(1, 3) + draw.randint(-2, 1), draw.randint(1, room)])
        length += 2 * SHARING_STEP * (room > 3 * SHARING_STEP)
        return text + self._letters(min(length, room) - used), images, self._draw_dense()

    def _draw_dense(self):
        adapters = self._family.adapters if self._llm.options.enable_lora else []
        return self._draw.choice([self._family.base, *adapters])

    def _draw_params(self):
        draw = self._draw
        most = draw.choice([1, 2, 6] if self._is_brief else [1, 2, 6, 12, 20, 40])
        options = {"max_tokens": most, "seed": draw.randrange(2**64), "n": draw.choice([1, 1, 1, 2, 3])}
        options |= draw.choice([{"temperature": 0}, {"temperature": 0.8}, {"temperature": 1.5, "top_k": 5}])
        options |= {"logprobs": draw.choice([None, None, 0, 2]), "prompt_logprobs": draw.choice([None] * 5 + [1])}
        if draw.random() < 0.2:
            options |= {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": draw.choice([0, -1])}
        if draw.random() < 0.15:
            options["logit_bias"] = {5: 5, 6: 5}  # which also makes loops for the n-gram drafter
        if draw.random() < 0.2:
            options["structured_outputs"] = {"regex": draw.choice(PATTERNS)}
        elif draw.random() < 0.15:
            options |= {"stop_token_ids": list(range(0, END, 6)), "min_tokens": draw.randint(0, most)}
        return SamplingParams(**options)

    def _letters(self, count):
        return "".join(self._draw.choices(ascii_letters, k=count))


def _late(fence):
    return SimpleNamespace(query=lambda: False, synchronize=fence.synchronize)


@torch.inference_mode()
def _litter(model):
    """As if every page and slot had last been used by a request that overflowed."""
    pools = [pool for cache in model.caches() for pool in (cache.keys, cache.values)]
    for pool in (*pools, *(state.data for state in model.states())):
        pool.fill_(torch.nan)


def _assert_all_is_given_back(engine):
    scheduler = engine.scheduler
    assert scheduler.running == 0
    for pool in (scheduler.pool, *([scheduler.states.pool] if scheduler.states else [])):
        assert pool.available == pool.size
    assert sorted(scheduler._free_seats) == list(range(engine.capacity.sequences))
    if lora := engine._runner.lora:
        assert not any(tenant.users for tenant in lora.slots._tenants.values())
