"""A scenario's results against dense runs of the same tokens, so that a near tie cannot make the two part ways."""

from itertools import takewhile
from operator import eq

import regex
import torch

from polyport.engine.inputs import _KEY_STRIDE
from polyport.ops.sampling import gumbel_noise
from support.tiny_models import END
from support.tiny_vision import IMAGE_ID

_TOLERANCES = {"float32": 5e-4, "float16": 0.08, "bfloat16": 0.5, "int8": 0.3, "fp8": 0.8}
"""Of a log-probability, for each format in use. With 8-bit weights, kernels may round their inputs too."""
_GRAMMAR_LETTERS = "abcdefmnosxy0123456789"
_GUESSES_CHECKED = 2


def check_scenario(scenario, family, options):
    formats = options.dtype, options.quantization, options.kv_cache_dtype
    tally, tolerance = scenario.tally, sum(_TOLERANCES.get(each, 0) for each in formats)
    for asked in scenario.asked:
        _check_hit(asked, scenario.asked, options)
        for answer in asked.answers:
            _check_ending(asked, answer, family.tokenizer, scenario.max_len)
            if answer.output.token_ids:
                _check_tokens(asked, answer, family, tolerance, tally)
        params = asked.params
        uses = {"requests": True, "aborts": asked.is_aborted, "prefix hits": asked.result.num_cached_tokens}
        uses |= {"images": asked.images, "adapters": asked.dense.request, "grammars": params.structured_outputs}
        tally.update(name for name, used in uses.items() if used)
    assert tally["misses among those"] <= 4 + tally["rows after close routing"] / 5
    if options.uses_draft_heads and not family.vision and tolerance == _TOLERANCES["float32"]:
        _check_guesses(scenario.guesses, tolerance)


def _check_hit(asked, everyone, options):
    """Only what a request with the same salt and adapter has computed."""
    prompt = asked.result.prompt_token_ids
    peers = [each for each in everyone if each is not asked and (each.salt, each.dense) == (asked.salt, asked.dense)]
    shared = [_common_length(prompt, answer.tokens) for each in peers for answer in each.answers]
    assert asked.result.num_cached_tokens <= max(shared, default=0) * options.enable_prefix_caching


def _common_length(first, second):
    return sum(takewhile(bool, map(eq, first, second)))


def _check_ending(asked, answer, tokenizer, max_len):
    output, params = answer.output, asked.params
    stops = [at for at, token in enumerate(output.token_ids, 1) if token in (END, *(params.stop_token_ids or ()))]
    room = min(params.max_tokens, max_len - len(asked.result.prompt_token_ids))
    if output.finish_reason == "abort":
        assert asked.is_aborted and not stops and len(output.token_ids) < room
    else:
        assert (output.finish_reason, len(output.token_ids)) == (("stop", stops[0]) if stops else ("length", room))
    assert output.text == tokenizer.decode(output.token_ids[: -1 if stops else None], skip_special_tokens=True)
    assert output.logprobs is None if params.logprobs is None else len(output.logprobs) == len(output.token_ids)


def _check_tokens(asked, answer, family, tolerance, tally):
    prompt, output = asked.result.prompt_token_ids, answer.output
    made = output.token_ids
    if family.vision and IMAGE_ID in made:  # after which transformers would look for one more image
        made = made[: made.index(IMAGE_ID) + 1]
    tokens = prompt + made
    logits, gaps = asked.dense.run(tokens[:-1], asked.text, asked.images)
    # Rounding may send a row to other experts, which later rows feel too. From there on, only most rows must match.
    doubtful = (gaps.cummin(0).values < tolerance / 4).tolist()
    scored = asked.result.prompt_logprobs if output.index == 0 else None
    assert scored is None or len(scored) == len(prompt)
    reported = [*(scored or [None] * len(prompt)), *(output.logprobs or [None] * len(made))]
    tally["tokens"] += len(made)
    for at in (at for at in range(1, len(tokens)) if at >= len(prompt) or reported[at] is not None):
        tally["rows after close routing"] += doubtful[at - 1]
        try:
            if reported[at] is not None:
                _check_logprobs(reported[at], logits[at - 1].log_softmax(0), tokens[at], tolerance, at)
            if at >= len(prompt):
                scores = _adjusted(logits[at - 1], asked.params, prompt, tokens[len(prompt) : at], family.tokenizer)
                _check_draw(tokens[at], scores, asked.params, answer.key, tolerance, at)
        except AssertionError:
            if not doubtful[at - 1]:
                raise
            tally["misses among those"] += 1


def _check_logprobs(found, expected, token, tolerance, position):
    assert token in found, position
    for each, entry in found.items():
        error = abs(entry.logprob - expected[each].item())
        assert error < tolerance, f"at {position}, token {each} has {entry.logprob}, not {expected[each]}"
        surely_above, maybe_above = ((expected > entry.logprob + margin).sum() for margin in (tolerance, -tolerance))
        assert surely_above < entry.rank <= maybe_above, f"at {position}, token {each} has rank {entry.rank}"


def _adjusted(logits, params, prompt, answer, tokenizer):
    scores = logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    if params.repetition_penalty:
        seen = scores[prompt + answer]
        scores[prompt + answer] = (seen / params.repetition_penalty).where(seen > 0, seen * params.repetition_penalty)
    counts = torch.tensor(answer, dtype=torch.long).bincount(minlength=len(scores))
    scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    if len(answer) < params.min_tokens:
        scores[[END, *params.stop_token_ids]] = -torch.inf
    if not params.structured_outputs:
        return scores
    pattern, text = params.structured_outputs.regex, tokenizer.decode(answer)
    letters = [each for each in _GRAMMAR_LETTERS if regex.fullmatch(pattern, text + each, partial=True)]
    allowed = tokenizer.convert_tokens_to_ids(letters) + [END] * bool(regex.fullmatch(pattern, text))
    return torch.full_like(scores, -torch.inf).index_put((torch.tensor(allowed),), scores[allowed])


def _check_draw(token, scores, params, key, tolerance, position):
    """It must beat each token that surely passes `top_k`, with the noise of the answer's key and this position."""
    margin = 2 * tolerance * (params.repetition_penalty or 1)
    least = scores.topk(params.top_k or len(scores)).values[-1]
    own_key = torch.tensor([key]) + position * torch.tensor(_KEY_STRIDE)
    noisy = scores + params.temperature * gumbel_noise(own_key, len(scores))[0]
    rivals = noisy.masked_fill(scores < least + margin, -torch.inf)
    assert scores[token] > least - margin, f"at {position}, token {token} is not allowed"
    assert noisy[token] > rivals.max() - margin, f"at {position}, token {token} was drawn, not {rivals.argmax()}"


def _check_guesses(guesses, tolerance):
    """Wrong drafts change no answer, so only this notices a draft head with a bad cache."""
    plain = [each for each in guesses if each[2] and not (each[0].dense.request or each[0].params.temperature)]
    for asked, tokens, drafts in plain[-_GUESSES_CHECKED:]:
        for draft, logits in zip(drafts, asked.dense.model.guess(tokens, len(drafts)), strict=True):
            assert logits.max() - logits[draft] < tolerance, f"a head guessed {drafts} after {len(tokens)} tokens"
            if draft != logits.argmax():  # a near tie, after which the two guess from different tokens
                break
