"""One rank's groups. Those for steps use the platform's collective backend, and those for messages use gloo."""

from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import distributed

from polyport import errors
from polyport.group import FOREVER, Group
from polyport.parallel.layout import Layout
from polyport.parallel.messages import Line, gather
from polyport.parallel.stalls import arrive


class StepGroups(NamedTuple):
    """Each is None where the layout has no use for it."""

    shards: Any = None
    """All ranks of the stage."""
    sequence: Any = None
    tensor: Any = None
    from_earlier: Any = None
    to_later: Any = None


class World:
    def __init__(self, layout: Layout, store: distributed.Store, backend: str, step_seconds: float) -> None:
        """All ranks make their groups in one order, since each waits for its members."""
        self.layout, self._store, self._groups = layout, store, list[Group]()
        # Group names are global to a process, which may have several engines. The first rank to come chooses.
        self._engine_id = store.compare_set("engine", "", uuid4().hex).decode()
        self.everyone = self._group("everyone", layout.rank, layout.size)
        self.loading = self._group(
            "loading", layout.rank, layout.size, "gloo", FOREVER if layout.rank else step_seconds
        )
        replica, shard, stage = layout.replica, layout.shard, layout.stage
        self.journal = Line(self._group(f"journal {replica}", layout.rank % layout.replica_size, layout.replica_size))
        self.orders, self.reports = dict[int, Line](), dict[int, Line]()
        for other in range(1, layout.replicas) if layout.rank == 0 else [replica] * layout.leads:
            self.orders[other] = Line(self._group(f"orders {other}", int(replica > 0), 2))
            self.reports[other] = Line(self._group(f"reports {other}", int(replica == 0), 2))

        def group(wanted: bool, name: str, rank: int, size: int) -> Group | None:
            # A follower may wait as long as the user pauses. A leader waits only within a step.
            seconds = step_seconds if layout.leads else FOREVER
            return self._group(f"{replica} {name}", rank, size, backend, seconds) if wanted else None

        (tensor, place), mixed = divmod(shard, layout.sequence), layout.sequence > 1
        self.steps = StepGroups(
            group(layout.shards > 1 or layout.size == 1, f"shards {stage}", shard, layout.shards),
            group(mixed, f"sequence {stage} {tensor}", place, layout.sequence),
            group(mixed and layout.tensor > 1, f"tensor {stage} {place}", tensor, layout.tensor),
            group(stage > 0, f"link {stage} {shard}", 1, 2),
            group(not layout.is_last_stage, f"link {stage + 1} {shard}", 0, 2),
        )

    def connect_steps(self, device: torch.device) -> None:
        """Some backends choose their network interface only at a group's first use."""
        steps, token = self.steps, torch.zeros(1, device=device)
        for group in filter(None, (steps.shards, steps.sequence, steps.tensor)):
            group.all_reduce(token)
        if steps.from_earlier:
            steps.from_earlier.receive(token, 0)
        if steps.to_later:
            steps.to_later.send(token, 1)

    def agree(self, value: Any, failure: BaseException | None = None) -> list[Any]:
        """Every rank's value. If any rank failed, all raise its error."""
        arrive(self._store, self.layout.rank)
        return raise_first(gather(self.everyone, (value, describe_failure(failure))))

    def abort(self) -> None:
        for group in filter(None, self.steps):
            group.abort()

    def close(self) -> None:
        while self._groups:
            self._groups.pop().close()

    def _group(self, name: str, rank: int, size: int, backend: str = "gloo", seconds: float = FOREVER) -> Group:
        self._groups.append(Group(backend, self._store, f"{self._engine_id} {name}", rank, size, seconds))
        return self._groups[-1]


def describe_failure(error: BaseException | None) -> tuple[str, str] | None:
    return (type(error).__name__, str(error)) if error else None


def raise_first(outcomes: list[Any]) -> list[Any]:
    """Each is a rank's value and its failure."""
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            kind, text = failure
            known = getattr(errors, kind, None)
            raise (known or errors.EngineError)(f"rank {rank}: " * bool(rank) + (text if known else f"{kind}: {text}"))
    return [value for value, _ in outcomes]
