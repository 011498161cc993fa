"""What this machine has: the platform to use, and the backends that can run on it."""

import logging
from collections.abc import Container
from dataclasses import dataclass, field

import torch

from polyport.errors import BindingError, DeviceError
from polyport.platform import Platform
from polyport.registry.kernel import Kernel
from polyport.registry.plugins import BACKENDS, PLATFORMS
from polyport.registry.rules import REFERENCE

logger = logging.getLogger(__name__)


def open_platform(device: str | torch.device | Platform) -> Platform:
    """`device` is `auto`, or a platform's name with an optional `:index`."""
    if isinstance(device, Platform):
        return device
    name, colon, index = str(device).partition(":")
    if colon and not (index.isascii() and index.isdigit()):
        raise DeviceError(f"the index in the device {device!r} must be a whole number")
    kind: type[Platform] = _best_present() if name == "auto" else PLATFORMS.load(name)
    if absence := kind.absence():
        raise DeviceError(f"the device {name!r} is not available: {absence}")
    return kind(int(index) if colon else None)


def _best_present() -> type[Platform]:
    present = []
    for name in PLATFORMS.names():
        try:
            kind = PLATFORMS.load(name)
            if (absence := kind.absence()) is None:
                present.append(kind)
            elif kind.has_hardware():
                logger.warning("This machine seems to have a %s device, but it cannot be used: %s", name, absence)
        except Exception as error:
            logger.warning("Passing over the platform %s: %s", name, error)
    if not present:
        raise DeviceError("no platform is available: `polyport devices` says why")
    return max(present, key=lambda kind: kind.is_accelerator)


@dataclass
class Catalogue:
    """Each installed backend's kernels on one platform, or the reason why it has none."""

    kernels: dict[str, tuple[type[Kernel], ...]] = field(default_factory=dict)
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)
    unneeded: list[str] = field(default_factory=list)
    """Not imported: some vendors' libraries take many seconds."""

    def require(self, backend: str) -> None:
        if backend in self.unavailable:
            raise BindingError(f"the backend {backend!r} is not available: {self.unavailable[backend]}")
        if backend != REFERENCE and backend not in self.kernels:
            known = sorted([REFERENCE, *self.kernels, *self.unavailable, *self.unneeded])
            raise BindingError(f"unknown backend {backend!r}: choose from {', '.join(known)}")


def find_backends(platform: Platform, only: Container[str] | None = None) -> Catalogue:
    catalogue = Catalogue()
    for name in BACKENDS.names():
        try:
            backend = BACKENDS.load(name)
            if missing := backend.needs - platform.features:
                catalogue.unavailable[name] = f"platform {platform.name} lacks {', '.join(sorted(missing))}"
            elif only is None or name in only:
                catalogue.kernels[name], catalogue.versions[name] = backend.load(), backend.versions()
            else:
                catalogue.unneeded.append(name)
        except BindingError as error:
            catalogue.unavailable[name] = str(error)
    return catalogue
