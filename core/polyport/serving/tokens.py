"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Any

from polyport.prompts import MAX_CHARACTERS_PER_TOKEN
from polyport.serving.bodies import Detokenize, Tokenize
from polyport.serving.catalogue import Served
from polyport.serving.conversations import read_conversation
from polyport.serving.refusals import Refusal

_MOST_CONTEXTS = 16


def tokenize(body: Tokenize, served: Served) -> dict[str, Any]:
    """A `prompt` may be longer than the context, since finding that out is one use of this."""
    tokenizer, max_len = served.intake.prompts.tokenizer, served.intake.max_len
    if (body.prompt is None) == (not body.messages):
        raise Refusal("give exactly one of prompt and messages")
    if body.prompt is None:
        if body.add_special_tokens:
            raise Refusal("the chat template adds the special tokens of messages", param="add_special_tokens")
        tokens = read_conversation(body, served).token_ids
    elif len(body.prompt) > MAX_CHARACTERS_PER_TOKEN * max_len:
        raise Refusal(f"the prompt is too long: the limit is {MAX_CHARACTERS_PER_TOKEN * max_len} characters")
    else:
        tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False, verbose=False)
    texts = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": max_len, "tokens": tokens, "token_strs": texts}


def detokenize(body: Detokenize, served: Served) -> dict[str, Any]:
    prompts, most = served.intake.prompts, _MOST_CONTEXTS * served.intake.max_len
    if len(body.tokens) > most:
        raise Refusal(f"there are {len(body.tokens)} tokens, and the limit is {most}", param="tokens")
    prompts.check_token_ids(body.tokens, "tokens")
    return {"prompt": prompts.tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False)}
