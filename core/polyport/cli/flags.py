"""Flags from the fields of `EngineOptions`, `SamplingParams` and `ServerOptions`, so that each is declared once."""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from functools import wraps
from types import UnionType
from typing import Annotated, Any, get_args

import typer

import polyport
from polyport.errors import OptionError
from polyport.options import EngineOptions
from polyport.quick_start import import_in_own_process
from polyport.sampling_params import SamplingParams
from polyport.serving.options import ServerOptions

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Flags = dict[str, Any]

_GROUPS: dict[str, Any] = {"engine": EngineOptions, "sampling": SamplingParams, "server": ServerOptions}
_REPEATED = {
    "stop": list[str],
    "stop_token_ids": list[int],
    "served_model_name": list[str],
    "allowed_media_domains": list[str],
}
_JSON = ("logit_bias", "speculative_config", "structured_outputs")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter named `engine`, `sampling` or `server` becomes that group's flags, and gets those that were given.

    The groups share `--seed`.
    """
    signature = inspect.signature(command)
    groups = {name: fields(kind) for name, kind in _GROUPS.items() if name in signature.parameters}
    added = {each.name: _parameter(each, group) for group, declared in groups.items() for each in declared}

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: _parse(name, value) for name in added if (value := arguments.pop(name)) not in (None, [])}
        for group, declared in groups.items():
            arguments[group] = {each.name: given[each.name] for each in declared if each.name in given}
        command(**arguments)

    own = [each.replace(kind=each.KEYWORD_ONLY) for each in signature.parameters.values() if each.name not in groups]
    run.__signature__ = signature.replace(parameters=[*own, *added.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *added.values())}
    return run


def load_llm(model: str, engine: Flags) -> "polyport.LLM":
    EngineOptions(**engine)  # before the slow imports
    import_in_own_process()
    return polyport.LLM(model, **engine)


def as_arguments(given: Flags) -> Iterator[str]:
    """The flags again, for another command."""
    for name, value in given.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            listed = value if name in _REPEATED else [json.dumps(value) if name in _JSON else value]
            yield from (f"--{flag}={each}" for each in listed)


def _parameter(declared: Field[Any], group: str) -> inspect.Parameter:
    kind: Any = get_args(declared.type)[0] if isinstance(declared.type, UnionType) else declared.type
    kind = _REPEATED.get(declared.name, kind if kind in (int, float, bool) else str)
    help, default = declared.metadata["help"], declared.default
    option = typer.Option(
        help=help, hidden=not help, show_default=default is not None and str(default), rich_help_panel=group.title()
    )
    return inspect.Parameter(
        declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _parse(name: str, value: Any) -> Any:
    if name not in _JSON:
        return value
    try:
        parsed = json.loads(value)
        return {int(token): bias for token, bias in parsed.items()} if name == "logit_bias" else parsed
    except (ValueError, AttributeError, RecursionError) as error:
        raise OptionError(f"--{name.replace('_', '-')} must be a JSON object: {error}") from error
