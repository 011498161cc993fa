"""The flag `--lora NAME=PATH`."""

from typing import Annotated

import typer

from polyport.errors import OptionError
from polyport.sampling_params import LoRARequest

LoraFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=PATH", help="A LoRA adapter's folder or hub name. It implies --enable-lora."),
]


def read_adapters(flags: list[str] | None, engine: dict[str, object]) -> dict[str, LoRARequest]:
    """By name. With any, LoRA is switched on in `engine`."""
    adapters: dict[str, LoRARequest] = {}
    for flag in flags or ():
        name, _, path = flag.partition("=")
        if not (name and path) or name in adapters:
            raise OptionError(f"--lora takes NAME=PATH, with a different name each time, not {flag!r}")
        adapters[name] = LoRARequest(name, len(adapters) + 1, path)
        engine.setdefault("enable_lora", True)
    return adapters


def only_adapter(adapters: dict[str, LoRARequest]) -> LoRARequest | None:
    if len(adapters) > 1:
        raise OptionError("give --lora only once here")
    return next(iter(adapters.values()), None)
