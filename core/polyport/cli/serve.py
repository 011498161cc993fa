"""`polyport serve`."""

from polyport.cli.flags import Flags, ModelName, with_flags
from polyport.options import EngineOptions
from polyport.serving.options import ServerOptions


@with_flags
def serve(model: ModelName, server: Flags, engine: Flags) -> None:
    """Serve OpenAI's API for chat and completions."""
    options, _ = ServerOptions(**server), EngineOptions(**engine)

    from polyport.serving.server import serve

    serve(model, engine, options)
