"""`polyport serve`."""

from polyport.cli.adapters import LoraFlag, read_adapters
from polyport.cli.flags import Flags, ModelName, with_flags
from polyport.errors import OptionError
from polyport.options import EngineOptions
from polyport.quick_start import import_in_own_process
from polyport.serving.options import ServerOptions


@with_flags
def serve(model: ModelName, server: Flags, engine: Flags, lora: LoraFlag = None) -> None:
    """Serve OpenAI's API for chat and completions."""
    options, adapters = ServerOptions(**server), read_adapters(lora, engine)
    if options.lora_dir is not None and not engine.setdefault("enable_lora", True):
        raise OptionError("--lora-dir contradicts --no-enable-lora")
    EngineOptions(**engine)  # before the slow imports
    import_in_own_process()

    from polyport.serving.server import serve

    serve(model, engine, options, adapters.values())
