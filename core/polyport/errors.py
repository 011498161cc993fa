"""Every error that Polyport raises on purpose. Each message names its cause."""


class PolyportError(Exception):
    """The base of all our errors."""


class OptionError(PolyportError, ValueError):
    """An engine option is invalid, or cannot be honoured."""


class RequestError(PolyportError, ValueError):
    """A prompt or its sampling parameters are invalid."""


class AdapterError(RequestError):
    """A LoRA adapter is missing or damaged, does not fit the model, or is of an unsupported kind."""


class CheckpointError(PolyportError):
    """A model's files are missing, damaged or of an unsupported kind."""


class DeviceError(PolyportError):
    """A device is unknown, absent or broken."""


class BindingError(PolyportError):
    """A backend is unknown, or cannot serve what it was pinned to."""


class EngineError(PolyportError):
    """The engine's process has ended, or is ending."""


class OutOfMemoryError(PolyportError):
    """The device has too little memory for the job."""
