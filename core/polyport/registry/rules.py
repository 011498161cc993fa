"""Which backend is tried first for which op: a user's pins, a model's wishes and a platform's defaults."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from polyport.batch import RowKind
from polyport.errors import BindingError
from polyport.ops.base import ROLES, Op

ALL_ROWS = range(1, 2**31)
REFERENCE = "reference"
FASTEST = "fastest"
_PIN_KINDS = {"decode": RowKind.DECODE, "prompt": RowKind.PROMPT, "verify": RowKind.VERIFY}


class Phase(NamedTuple):
    """The key of the binding table: the kinds of row in a step, and a band of row counts."""

    kinds: RowKind
    rows: range

    def within(self, kinds: RowKind, rows: range) -> bool:
        return self.kinds in kinds and rows.start <= self.rows.start and self.rows.stop <= rows.stop


@dataclass(frozen=True)
class Rule:
    """Offer a backend the steps that match. None matches everything."""

    backend: str
    op: str | None = None
    role: str | None = None
    kinds: RowKind = RowKind.ANY
    rows: range = ALL_ROWS
    pin: str | None = None
    """The user's own words, if this rule must be obeyed."""

    def names(self, op: Op) -> bool:
        return self.op in (None, op.name) and self.role in (None, op.role)

    def selects(self, op: Op, phase: Phase) -> bool:
        return self.names(op) and phase.within(self.kinds, self.rows)


def parse_pins(text: str | None, op_names: Collection[str]) -> list[Rule]:
    """Read `triton`, or `attention=fa3,vision.attention=sdpa,attention.decode=triton`. The narrowest comes first."""
    rules = [_parse_pin(pin.strip(), op_names) for pin in (text or "").split(",") if pin.strip()]
    targets: dict[object, Rule] = {}
    for rule in rules:
        other = targets.setdefault((rule.op, rule.role, rule.kinds), rule)
        if other.backend != rule.backend:
            raise BindingError(f"the pins {other.pin!r} and {rule.pin!r} contradict each other")
    return sorted(rules, key=lambda rule: (rule.op is None, rule.role is None, rule.kinds == RowKind.ANY))


def _parse_pin(pin: str, op_names: Collection[str]) -> Rule:
    target, equals, backend = (part.strip() for part in pin.rpartition("="))
    if not equals:
        return Rule(backend, pin=pin)
    words = target.split(".")
    role = words.pop(0) if len(words) > 1 and words[0] in ROLES else None
    kinds = _PIN_KINDS[words.pop()] if words[:-1] == ["attention"] and words[-1] in _PIN_KINDS else RowKind.ANY
    if len(words) != 1 or words[0] not in op_names:
        raise BindingError(
            f"cannot read the pin {pin!r}: write [ROLE.]OP=BACKEND, where the roles are {', '.join(ROLES)} and the ops "
            f"are {', '.join(sorted(op_names))}, attention.prompt, attention.decode and attention.verify"
        )
    return Rule(backend, words[0], role, kinds, pin=pin)
