"""An answer as plain data, for another rank. Text stays behind."""

from typing import Any

from polyport.engine.answer import Answer
from polyport.errors import RequestError
from polyport.grammars import as_lark
from polyport.lora.files import AdapterFiles
from polyport.lora.store import Adapter
from polyport.prompts import Tokenized
from polyport.results import RequestOutput
from polyport.sampling_params import SamplingParams
from polyport.vision.pictures import Picture


class Packer:
    """Answers of one request come together, and their prompt travels once."""

    def __init__(self) -> None:
        self._last: RequestOutput | None = None

    def pack(self, answer: Answer) -> list[Any]:
        shared = None
        if answer.request is not self._last:
            self._last, params = answer.request, answer.params
            grammar = params.structured_outputs and {"grammar": as_lark(params.structured_outputs)}
            settings = vars(params) | {"stop": None, "seed": None, "structured_outputs": grammar}
            pictures = [list(vars(each).values()) for each in answer.pictures]
            adapter = answer.adapter and answer.adapter._replace(kept=None)
            shared = answer.request.prompt_token_ids, pictures, answer.positions, settings, adapter
        return [shared, answer.key, answer.salt, answer.limit, list(answer.stop_ids), answer.scores_prompt]


class Unpacker:
    def __init__(self, compile_grammar: Any = None) -> None:
        """Only a rank that leads needs grammars. The others take its tokens."""
        self._compile = compile_grammar

    def unpack(self, shared: Any, key: int, salt: bytes, limit: int, stop_ids: list[int], scores: bool) -> Answer:
        if shared:
            ids, pictures, positions, settings, adapter = shared
            self._prompt = Tokenized(None, ids, None, tuple(Picture(*each) for each in pictures), positions)
            self._params, grammar = SamplingParams(**settings), settings["structured_outputs"]
            try:
                self._grammar, self._refusal = grammar and self._compile and self._compile(grammar["grammar"]), ""
            except RequestError as error:  # one limit is on time, so rank 0 may have accepted it
                self._grammar, self._refusal = None, str(error)
            self._adapter = adapter and Adapter(adapter_files(adapter[0]), *adapter[1:])
        request = RequestOutput(None, self._prompt.token_ids, [], prompt_logprobs=[None] if scores else None)
        answer = Answer(
            request, self._prompt, self._params, key=key, salt=salt, max_len=limit, end_ids=frozenset(stop_ids),
            tokenizer=None, streaming=False, grammar=self._grammar, adapter=self._adapter,
        )  # fmt: skip
        answer.scores_prompt, answer.reusable = scores, 0 if scores else limit
        if self._refusal:
            answer.finish("error", self._refusal)
        return answer


def adapter_files(plain: list[Any]) -> AdapterFiles:
    return AdapterFiles(plain[0], tuple(map(tuple, plain[1])))
