"""`polyport generate`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

import polyport
from polyport.cli.adapters import LoraFlag, only_adapter, read_adapters
from polyport.cli.batch_file import Row, read_rows, result_row, row_error
from polyport.cli.flags import Flags, ModelName, load_llm, with_flags
from polyport.cli.terminal import as_json, printable
from polyport.errors import OptionError, RequestError
from polyport.results import RequestOutput
from polyport.sampling_params import LoRARequest

if TYPE_CHECKING:
    from polyport.prompts import PromptReader, Tokenized


@with_flags
def generate(
    model: ModelName,
    engine: Flags,
    sampling: Flags,
    prompt: Annotated[str | None, typer.Option(help="The text to complete.")] = None,
    input: Annotated[Path | None, typer.Option(help='JSON Lines: {"prompt": ...} or {"messages": ...}.')] = None,
    output: Annotated[Path | None, typer.Option(help="Write results here, not to stdout.")] = None,
    lora: LoraFlag = None,
) -> None:
    """Complete a prompt, or every row of a file."""
    if (prompt is None) == (input is None):
        raise OptionError("give exactly one of --prompt and --input")
    params = polyport.SamplingParams(**sampling)
    rows = read_rows(input) if input else {1: {"prompt": prompt}}
    adapters = read_adapters(lora, engine)
    names = [_adapter_name(row, adapters, input, line) for line, row in rows.items()]
    if input and output and output.exists() and output.samefile(input):
        raise OptionError("--output would overwrite --input")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise OptionError(f"cannot write {output}: it must be a file in a folder that exists")
    as_text = not input and params.n == 1 and params.logprobs is None and params.prompt_logprobs is None
    with load_llm(model, engine) as llm:
        intakes = {name: llm.intake.for_adapter(adapters.get(name)) for name in ("", *adapters)}
        prompts = []
        for (line, row), name in zip(rows.items(), names, strict=True):
            try:
                prompts.append(_read(intakes[name].prompts, row))
            except RequestError as error:
                raise row_error(input, line, error) if input else error from None
        writer = _Writer(list(rows.values()), as_text)
        results = llm.results(prompts, params, bool(input), [intakes[name] for name in names], salvage=writer.write)
        with _opened(output) as writer.stream, _interrupted_by_sigterm(), writer.explaining_gaps(), closing(results):
            for index, result in enumerate(results):
                writer.write(index, result)
        if llm.acceptance_rate is not None:
            print(f"{llm.acceptance_rate:.0%} of {llm.engine.verified_drafts} drafts were accepted.", file=sys.stderr)
    if writer.failures:
        raise RequestError(f"{len(writer.failures)} of the answers failed, the first because {writer.failures[0]}")


class _Writer:
    stream: TextIO

    def __init__(self, rows: list[Row], as_text: bool) -> None:
        self._rows, self._as_text, self._written = rows, as_text, 0
        self.failures: list[object] = []

    def write(self, index: int, result: RequestOutput) -> None:
        if self._as_text:
            lines = [printable(each.text) if self.stream.isatty() else each.text for each in result.outputs]
        else:
            lines = [as_json(result_row(self._rows[index], result, each)) for each in result.outputs]
        self.stream.write("".join(f"{line}\n" for line in lines))
        self.stream.flush()
        self._written += 1
        self.failures += [each.stop_reason for each in result.outputs if each.finish_reason == "error"]

    @contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        try:
            yield
        finally:
            if 0 < self._written < len(self._rows):
                print(f"Stopped, with {self._written} of {len(self._rows)} rows finished and written.", file=sys.stderr)


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """As by Ctrl-C, since that is how a scheduler ends a job whose time is up."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _adapter_name(row: Row, adapters: dict[str, LoRARequest], input: Path | None, line: int) -> str:
    """Empty for the base model. A lone adapter serves every row that does not say otherwise."""
    if input is None:
        return adapter.lora_name if (adapter := only_adapter(adapters)) else ""
    if not adapters or ("lora" not in row and len(adapters) == 1):
        return next(iter(adapters), "")
    if row.get("lora", "") not in (None, *adapters):
        raise row_error(input, line, f"lora must be one of {', '.join(adapters)}, or null for the base model")
    return row["lora"] or ""


def _read(reader: "PromptReader", row: Row) -> "Tokenized":
    if row.get("messages") is not None:
        variables, salt = row.get("chat_template_kwargs"), row.get("cache_salt")
        return reader.read_chat(row["messages"], variables, salt, tools=row.get("tools"))
    return reader.read({key: row.get(key) for key in ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")})


@contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    try:
        with output.open("w", encoding="utf-8") as stream:
            yield stream
    except OSError as error:
        raise OptionError(f"cannot write {output}: {error.strerror}") from error
