"""Incremental detokenising and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from polyport.engine.text import TextStream
from support.tiny_models import byte_tokenizer

BYTES = byte_tokenizer()
PIECES = ["▁Say", "go", "▁EN", "D", "▁Paris", *(f"<0x{byte:02X}>" for byte in range(256))]


def piece_tokenizer():
    """Like Llama 2's and Mistral's: spaces are ▁, the first is dropped, and rare characters are spelt in bytes."""
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def stream(tokenizer, prompt, tokens, stops=()):
    """The final text. What was shown along the way must never be taken back."""
    text, shown = TextStream(tokenizer, prompt, True, stops), []
    for token in tokens:
        if text.push(token, may_stop=True):
            break
        shown.append(text.settled)
    final = text.finish()
    assert all(final.startswith(each) for each in shown)
    return final


def test_a_stop_string_that_spans_tokens():
    assert stream(piece_tokenizer(), [0], [1, 2, 3, 4], stops=[" END"]) == "go"


def test_the_answer_keeps_its_first_space():
    assert stream(piece_tokenizer(), [0], [4]) == " Paris"


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_characters_that_arrive_one_byte_at_a_time(kind):
    def spell(text):
        return BYTES.encode(text) if kind == "bytes" else [5 + byte for byte in text.encode()]

    tokenizer = BYTES if kind == "bytes" else piece_tokenizer()
    assert stream(tokenizer, spell("🎉🎉"), spell("한🙂a")) == "한🙂a"
    assert TextStream(tokenizer, spell("🎉🎉"), True, ()).finish(spell("한🙂a")) == "한🙂a"


@given(st.lists(st.integers(0, 257), max_size=30))
def test_any_tokens_give_what_one_decode_gives(tokens):
    assert stream(BYTES, BYTES.encode("x"), tokens) == BYTES.decode(tokens, skip_special_tokens=True)


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_be_completed(text, stops):
    ends = (text[:end] for end in range(len(text) + 1))
    seen = next((each for each in ends if any(stop in each for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=len(seen))]
    assert stream(BYTES, BYTES.encode("x"), BYTES.encode(text), stops) == expected


def test_skipped_tokens_are_not_decoded_again(monkeypatch):
    text, lengths, decode = TextStream(BYTES, BYTES.encode("x"), True, ()), [], BYTES.decode
    monkeypatch.setattr(BYTES, "decode", lambda ids, *args, **kwargs: lengths.append(len(ids)) or decode(ids, *args))
    for _ in range(50):
        text.push(BYTES.eos_token_id, may_stop=True)
    assert max(lengths) == 2
