"""The flags of `polyport serve`, beside the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass

from polyport.errors import OptionError
from polyport.fields import TEXT, Check, check_fields, integer, number, option

KEY_VARIABLES = ("POLYPORT_API_KEY", "VLLM_API_KEY")
_NAMES = Check(lambda names: all(names), "names that are not empty")
_KEY = Check(bool, "a key that is not empty")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", TEXT, "The address to listen on.")
    port: int = option(8000, integer(0, 65535), "0 takes any free port.")
    api_key: str | None = option(None, _KEY, f"Guards everything but /health. Or set {KEY_VARIABLES[0]}.")
    served_model_name: Sequence[str] | None = option(None, _NAMES, "What requests call the model. May be repeated.")
    chat_template: str | None = option(None, TEXT, "A Jinja file or its text, in place of the model's template.")
    allowed_media_domains: Sequence[str] | None = option(
        None, _NAMES, "A HOST or HOST:PORT that images may be fetched from. May be repeated."
    )
    lora_dir: str | None = option(None, TEXT, "Let clients load adapters from inside this folder, and unload them.")
    max_body_bytes: int = option(2**25, integer(1), "The largest request, and the most that one may have fetched.")
    max_queue_length: int = option(2048, integer(1), "The most answers that wait, run or are still being sent.")
    shutdown_timeout: float = option(30.0, number(0, 1e6), "Seconds that running requests get after SIGTERM.")

    def __post_init__(self) -> None:
        check_fields(self, OptionError)
