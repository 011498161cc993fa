"""The light descriptor that a backend's entry point names."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from polyport.errors import BindingError

if TYPE_CHECKING:
    from polyport.registry.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Importing a descriptor must not import its kernels, or any vendor's library."""

    api_version: int
    kernels: str
    """`module:NAME` of a sequence of kernel classes, preferred first."""
    needs: frozenset[str] = frozenset()
    """Features that the platform must have."""
    libraries: tuple[str, ...] = ()
    """Distributions whose versions can change what the kernels do."""
    install: str = ""
    """How to get the vendor's library, for when it cannot be imported."""

    def load(self) -> tuple[type[Kernel], ...]:
        """Import the kernels, or raise `BindingError` with the reason."""
        try:
            return tuple(resolve_name(self.kernels))
        except Exception as error:
            hint = f". {self.install}" if self.install else ""
            raise BindingError(f"importing it raised {type(error).__name__}: {error}{hint}") from error

    def versions(self) -> dict[str, str]:
        return {name: found.version for name in self.libraries for found in metadata.distributions(name=name)}
