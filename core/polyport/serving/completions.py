"""`/v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import Any

from polyport.intake import read_each
from polyport.remote.job import Job
from polyport.results import TokenLogprobs
from polyport.serving.bodies import Completion
from polyport.serving.catalogue import Served
from polyport.serving.reply import Piece, Reply
from polyport.serving.spelling import finite


class CompletionReply(Reply):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: Completion, model: str, served: Served) -> None:
        intake, self._spelling, self._echoes = served.intake, served.spelling, body.echo
        self._only_scores = body.max_tokens == 0
        """The engine always draws a token, and that one is then dropped."""
        scores = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
        params = intake.complete(body.sampling(max_tokens=1 if self._only_scores else body.max_tokens, **scores))

        def read(prompt: Any) -> Any:
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            tokenized = intake.prompts.read({key: prompt, "cache_salt": body.cache_salt})
            if body.echo and tokenized.text is None:
                text = intake.prompts.tokenizer.decode(tokenized.token_ids, clean_up_tokenization_spaces=False)
                tokenized = tokenized._replace(text=text)
            return intake.request(tokenized, params)

        super().__init__(body, model, Job(read_each(read, body.prompts), intake.tokenizer, body.stream))
        self._offsets: dict[int, _Offsets] = {}

    def take_pieces(self) -> list[Piece]:
        pieces = super().take_pieces()
        if self._only_scores:
            return [Piece(each.choice, True, "", [], each.logprobs and [], "length") for each in pieces]
        return pieces

    def is_slow(self, pieces: list[Piece]) -> bool:
        return super().is_slow(pieces) or (self._echoes and any(piece.is_first for piece in pieces))

    def choice(self, piece: Piece) -> dict[str, Any] | None:
        if not (piece.text or self._has_news(piece)):
            return None
        result, echoes = self.job.answers[piece.choice].request, self._echoes and piece.is_first
        choice: dict[str, Any] = {"text": f"{result.prompt}{piece.text}" if echoes else piece.text}
        if piece.logprobs is not None:
            tokens = result.prompt_token_ids * echoes + piece.token_ids
            scores = [*(result.prompt_logprobs or ()) * echoes, *piece.logprobs]
            choice["logprobs"] = self._logprobs(self._offsets.setdefault(piece.choice, _Offsets()), tokens, scores)
        return choice

    def _may_send(self, index: int) -> bool:
        """A prompt's scores come with its first answer."""
        return not self._echoes or bool(self.job.answers[index].request.outputs[0].token_ids)

    def _logprobs(
        self, offsets: "_Offsets", tokens: list[int], scores: Sequence[TokenLogprobs | None]
    ) -> dict[str, Any]:
        return {
            "tokens": list(map(self._spelling.text, tokens)),
            "token_logprobs": [own and finite(own[token]) for token, own in zip(tokens, scores, strict=True)],
            "top_logprobs": [own and self._by_text(own) for own in scores],
            "text_offset": [offsets.advance(self._spelling.bytes(token)) for token in tokens],
        }

    def _by_text(self, scores: TokenLogprobs) -> dict[str, float]:
        """Of two tokens with one spelling, the likelier stays."""
        named: dict[str, float] = {}
        for token, entry in sorted(scores.items(), key=lambda item: item[1].rank):
            named.setdefault(self._spelling.text(token), finite(entry))
        return named


class _Offsets:
    def __init__(self) -> None:
        self._characters, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: bytes) -> int:
        start = self._characters
        self._characters += len(self._decoder.decode(token))
        return start
