"""`polyport chat`."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from polyport.cli.adapters import LoraFlag, only_adapter, read_adapters
from polyport.cli.flags import Flags, ModelName, load_llm, with_flags
from polyport.cli.terminal import printable
from polyport.errors import OptionError, RequestError
from polyport.sampling_params import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from polyport.llm import LLM

Messages = list[dict[str, Any]]
_ASKS_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "seed"}
"""Where neither the user nor the model sets one of these, chat is greedy, as transformers is."""


@with_flags
def chat(
    model: ModelName,
    engine: Flags,
    sampling: Flags,
    prompt: Annotated[str | None, typer.Option(help="Answer this one message, and leave.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Show this with the first message. Repeatable.")] = None,
    lora: LoraFlag = None,
) -> None:
    """Talk to a model. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves."""
    params = SamplingParams(**sampling)
    if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise OptionError("chat shows the text of one answer: use generate for --n and log-probabilities")
    if prompt is not None and not prompt.strip():
        raise RequestError("the prompt is empty")
    opening = [] if system is None else [{"role": "system", "content": system}]
    images = [_image_part(path) for path in image or ()]
    adapter = only_adapter(read_adapters(lora, engine))
    with load_llm(model, {"max_num_seqs": 1, "max_loras": 1} | engine) as llm:
        if not (sampling | llm.defaults.settings).keys() & _ASKS_FOR_SAMPLING:
            params = replace(params, temperature=0)
        if prompt is None:
            if images:  # so that the user hears of a problem before typing
                llm.prompts.read_chat([*opening, _question("?", images)])
            _converse(partial(_answer, llm, adapter, params), opening, images)
        else:
            _answer(llm, adapter, params, [*opening, _question(prompt, images)])


def _image_part(path: Path) -> dict[str, Any]:
    from polyport.vision.decoding import decode, open_image  # slow to import

    try:
        return {"type": "image_pil", "image_pil": decode(open_image(path))}
    except RequestError as error:
        raise RequestError(f"--image {path}: {error}") from None


def _question(text: str, images: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _converse(answer: Callable[[Messages], str], opening: Messages, images: list[dict[str, Any]]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    history = opening
    while True:
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, _question(line, images if history is opening else [])]
            try:
                history = [*asked, {"role": "assistant", "content": answer(asked)}]
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                print(printable(str(error)) or "Stopped.", file=sys.stderr)


def _answer(llm: "LLM", adapter: LoRARequest | None, params: SamplingParams, messages: Messages) -> str:
    shown = 0
    with closing(llm.stream(llm.intake.for_adapter(adapter).prompts.read_chat(messages), params, adapter)) as updates:
        try:
            for result in updates:
                [output] = result.outputs
                print(printable(output.text[shown:]), end="", flush=True)
                shown = len(output.text)
        finally:
            print()
    if output.finish_reason == "error":
        raise RequestError(str(output.stop_reason))
    if output.finish_reason == "length" and params.max_tokens is None:
        print("The answer was cut off at the length limit.", file=sys.stderr)
    return output.text
