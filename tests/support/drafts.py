"""Random weights accept no drafts, so tests script them."""

import random

from polyport.engine.drafts import Drafter
from support.tiny_models import VOCABULARY


class Scripted(Drafter):
    """Knows the plain answers. `script` gives, for each call, a "+" for each right draft and a "-" for each wrong."""

    def __init__(self, results, script):
        self.texts = {
            tuple(each.prompt_token_ids): each.prompt_token_ids + each.outputs[0].token_ids for each in results
        }
        self.script = script

    def propose(self, answer):
        truth = self.texts[tuple(answer.request.prompt_token_ids)][len(answer.tokens) :]
        return [(token + (mark == "-")) % VOCABULARY for token, mark in zip(truth, self.script(answer), strict=False)]


def at_random(seed):
    choose = random.Random(seed).choice
    return lambda _: choose(["", "+", "-", "++-", "+--", "+++", "+++", "-++"])
