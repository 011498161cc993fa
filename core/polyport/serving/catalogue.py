"""What a request's `model` may name."""

import time
from collections.abc import Sequence
from typing import Any

from polyport.intake import Intake
from polyport.serving.dialect import Dialect
from polyport.serving.refusals import Refusal
from polyport.serving.spelling import Spelling


class Served:
    """What reads one model's prompts and answers. It takes up to a second to make."""

    def __init__(self, intake: Intake, template: str | None) -> None:
        self.intake, self.template, self.spelling = intake, template, Spelling(intake)
        self._dialect = intake.tokenizer and Dialect(intake.tokenizer, template)

    @property
    def dialect(self) -> Dialect:
        _ = self.intake.prompts.tokenizer  # which says so if there is none
        return self._dialect


class Catalogue:
    def __init__(self, names: Sequence[str], base: Served) -> None:
        self._served, self._base_name, self._created = dict.fromkeys(names, base), names[0], int(time.time())

    def find(self, name: str | None) -> tuple[str, Served]:
        name = name or self._base_name
        if name not in self._served:
            raise Refusal(f"the model {name!r:.200} does not exist: see /v1/models", 404, "model", "model_not_found")
        return name, self._served[name]

    def card(self, name: str) -> dict[str, Any]:
        name, served = self.find(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "polyport"}
        return card | {"max_model_len": served.intake.max_len}

    def cards(self) -> list[dict[str, Any]]:
        return list(map(self.card, self._served))
