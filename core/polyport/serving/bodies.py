"""What a request's body may hold. Null means absent, and any field that is not named here is refused."""

import asyncio
import codecs
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import ClientDisconnect, Request

from polyport.sampling_params import SamplingParams, StructuredOutputsParams
from polyport.serving.refusals import Refusal
from polyport.serving.threads import inline_if

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOKEN_SETTINGS = 1024
"""Entries in `logit_bias` or `stop_token_ids`, which every step goes through."""
MAX_MESSAGES = 8192
MAX_TOOLS = 512
_UPLOAD_SECONDS = 120
_QUICKLY_PARSED_BYTES = 2**16
_QUICKLY_TOKENIZED_BYTES = 2**12

_WITHOUT_EFFECT = (
    "metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id",
    "safety_identifier", "service_tier", "store", "user",
)  # fmt: skip
_SWITCHED_OFF = {
    "best_of": 1, "echo": False, "functions": [], "include_reasoning": True, "include_stop_str_in_output": False,
    "length_penalty": 1, "modalities": ["text"], "priority": 0, "suffix": "", "use_beam_search": False,
    "verbosity": "medium",
}  # fmt: skip
"""Features that we lack, each with the value that does not ask for it."""

Count = Annotated[int, Meta(ge=0, le=2**62)]
Rivals = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class StreamOptions(Body):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = False


class Schema(Body):
    schema: dict[str, Any] = {}
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Generation(Body, kw_only=True):
    """`SamplingParams` checks the fields that it shares with this."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_TOKEN_SETTINGS)] | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_TOKEN_SETTINGS)] | None = None
    max_tokens: Count | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None

    def sampling(self, **changes: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in _SHARED_FIELDS}
        given["structured_outputs"] = self.structure()
        return SamplingParams(**{name: value for name, value in (given | changes).items() if value is not None})

    def structure(self) -> StructuredOutputsParams | None:
        asked, form = self.structured_outputs, self.response_format
        if form and form.type != "text":
            if asked is not None:
                raise Refusal("give response_format or structured_outputs, not both", param="response_format")
            if form.type == "json_schema" and not form.json_schema:
                raise Refusal("response_format has no json_schema", param="response_format")
            schema = form.json_schema if form.type == "json_schema" else None
            asked = {"json": schema.schema} if schema else {"json_object": True}
        return None if asked is None else SamplingParams(structured_outputs=asked).structured_outputs


_SHARED_FIELDS = [each.name for each in fields(SamplingParams) if each.name in Generation.__struct_fields__]


class Completion(Generation, kw_only=True):
    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Rivals | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class Function(Body, kw_only=True, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Generation, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Tokenize(Chat, kw_only=True):
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: list[int]
    model: str | None = None


class UnloadAdapter(Body, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapter(UnloadAdapter, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B], limit: int) -> tuple[B, bool]:
    """Also returns whether it is so small that a thread would cost more than the work on it."""
    headers = request.headers
    # A web page may post other types to any address, loopback too, without the browser asking first.
    if "origin" in headers and not headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal("the content type must be application/json")
    data, declared = bytearray(), int(headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            chunks = request.stream()
            while max(declared, len(data)) <= limit and (chunk := await anext(chunks)):
                data += chunk
    except (TimeoutError, ClientDisconnect):
        raise Refusal(f"the body did not arrive within {_UPLOAD_SECONDS} s", 408) from None
    if max(declared, len(data)) > limit:
        raise Refusal(f"the body is too large: the limit is {limit} bytes", 413)
    return await inline_if(len(data) < _QUICKLY_PARSED_BYTES, _parse, data, kind), len(data) < _QUICKLY_TOKENIZED_BYTES


def _parse(data: bytearray, kind: type[B]) -> B:
    try:
        body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not a valid JSON object: {error}") from error
    known = kind.__struct_fields__
    for name, value in body.items():
        if not (name in known or value is None or name in _WITHOUT_EFFECT or value == _SWITCHED_OFF.get(name)):
            raise Refusal(f"the parameter {name!r:.80} is not supported", param=name[:80], code="unsupported_parameter")
    try:
        return msgspec.convert({name: body[name] for name in known if body.get(name) is not None}, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise Refusal(str(error), param=str(error).partition("at `$.")[2].partition("`")[0][:80] or None) from error
