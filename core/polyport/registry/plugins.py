"""Finding backends, platforms and models through entry points. Ours arrive the same way as anyone's."""

from typing import Any

from stevedore import NamedExtensionManager

from polyport.errors import BindingError, CheckpointError, DeviceError, PolyportError

API_VERSION = 1


class PluginGroup:
    """Imports a plugin only when it is asked for by name."""

    def __init__(self, noun: str, error: type[PolyportError]) -> None:
        self.noun, self.error = noun, error
        self.namespace = f"polyport.{noun}s"

    def names(self) -> list[str]:
        return sorted(set(NamedExtensionManager(self.namespace, []).entry_points_names()))

    def load(self, name: str) -> Any:
        """The plugin, or an error that says why not. stevedore alone would only log a failure or a conflict."""
        entries = [
            entry for entry in NamedExtensionManager(self.namespace, []).list_entry_points() if entry.name == name
        ]
        if not entries:
            raise self.error(f"unknown {self.noun} {name!r}: choose from {', '.join(self.names())}")
        if len(entries) > 1:
            raise self.error(
                f"{' and '.join(entry.value for entry in entries)} both take the {self.noun} name {name!r}"
            )
        try:
            plugin = entries[0].load()
        except Exception as error:
            raise self.error(f"importing the {self.noun} {name!r} raised {type(error).__name__}: {error}") from error
        version = getattr(plugin, "api_version", None)
        if version != API_VERSION:
            raise self.error(f"the {self.noun} {name!r} is written for plugin API {version}, and ours is {API_VERSION}")
        return plugin


BACKENDS = PluginGroup("backend", BindingError)
PLATFORMS = PluginGroup("platform", DeviceError)
MODELS = PluginGroup("model", CheckpointError)
