"""The contents of `speculative_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from polyport.errors import OptionError
from polyport.fields import check_fields, integer, one_of, option

MOST_DRAFTS = 31


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str = option("", one_of("mtp", "ngram"))
    num_speculative_tokens: int = option(3, integer(1, MOST_DRAFTS))
    prompt_lookup_min: int = option(3, integer(1, 64))
    prompt_lookup_max: int = option(8, integer(1, 64))

    def __post_init__(self) -> None:
        check_fields(self, OptionError)
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise OptionError("prompt_lookup_min is more than prompt_lookup_max")

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Speculation":
        """One bound of the lookup, given alone, moves the other's default out of its way."""
        known = [each.name for each in fields(cls) if config.get("method") != "mtp" or "lookup" not in each.name]
        if unknown := [key for key in config if key not in known]:
            raise OptionError(f"speculative_config has the unknown key {unknown[0]!r}: its keys are {', '.join(known)}")
        low, high = (config.get(f"prompt_lookup_{end}") for end in ("min", "max"))
        moved = {"prompt_lookup_min": min(high, cls.prompt_lookup_min)} if isinstance(high, int) else {}
        moved |= {"prompt_lookup_max": max(low, cls.prompt_lookup_max)} if isinstance(low, int) else {}
        return cls(**{**moved, **config})
