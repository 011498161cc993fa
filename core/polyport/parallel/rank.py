"""What one rank does differently while it starts, and what all must agree on."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch

from polyport.engine.capacity import Capacity
from polyport.engine.startup import Alone, BoundModel
from polyport.errors import BindingError
from polyport.layers.model import Model
from polyport.lora.store import AdapterStore
from polyport.ops import Step
from polyport.ops.collectives import Broadcast
from polyport.options import EngineOptions
from polyport.parallel.adapters import FollowingStore, LeadingStore
from polyport.parallel.splitting import split_model
from polyport.parallel.world import World
from polyport.registry.report import report

_T = TypeVar("_T")


class Rank(Alone):
    def __init__(self, world: World, options: EngineOptions) -> None:
        self._world, self._options = world, options
        self.samples = world.layout.is_last_stage

    def split(self, model: Model) -> None:
        split_model(model, self._options, self._world.layout, self._world.steps)

    def after_sampling(self) -> tuple[Step, ...]:
        """Only the leader has the grammars, and other chips may round differently."""
        group = self._world.steps.shards
        return (Step(Broadcast(dtype=torch.int64), group=group),) if group else ()

    def adapter_store(self, *arguments: Any) -> AdapterStore:
        return (FollowingStore if self._world.layout.rank else LeadingStore)(self._world.loading, *arguments)

    def common(self, items: list[_T]) -> list[_T]:
        others = self._world.agree(list(map(repr, items)))
        return [each for each in items if all(repr(each) in own for own in others)]

    def bind(self, bind: Callable[[], BoundModel]) -> BoundModel:
        """Rank 0 goes first, so that the others find its probes and compiled kernels in the cache."""
        first, _ = self._together(lambda: None if self._world.layout.rank else bind(), lambda _: None)
        bound, _ = self._together(lambda: first or bind(), lambda _: None)
        found = report(bound.binding)
        kernels = {
            f"{each['role']} {' + '.join(each['ops'])}: {each['backend']}.{each['kernel']}"
            for each in found["bindings"]
        }
        cache = {f"the cache format {found['cache']}"} if bound.model.caches() else set()
        self._compare(
            self._world.agree(
                (self._world.layout.stage, sorted(kernels | cache), sorted(bound.binding.catalogue.unavailable))
            )
        )
        return bound

    def fit(self, bound: BoundModel, load: Callable[[], Capacity]) -> Capacity:
        """Every scheduler must have the same limits: the least of any rank's."""
        capacity, found = self._together(load, lambda own: (asdict(own), bool(bound.model.caches())))
        paged = [own for own, has_cache in found if has_cache] or [own for own, _ in found]
        if len({own["page_size"] for own in paged}) > 1:
            raise BindingError("the stages of the pipeline bound different page sizes: pin their attention")
        least = {name: min(own[name] for own in paged) for name in ("max_len", "pages", "page_size")}
        least |= {
            name: min(filter(None, (own[name] for own, _ in found)), default=0)
            for name in ("sequences", "rows", "states", "verify_rows")
        }
        return replace(capacity, **least)

    def _together(self, run: Callable[[], _T], describe: Callable[[_T], Any]) -> tuple[_T, list[Any]]:
        try:
            result = run()
        except Exception as error:
            self._world.agree(None, error)
            raise
        return result, self._world.agree(describe(result))

    def _compare(self, ranks: list[tuple[int, list[str], list[str]]]) -> None:
        """Ranks of one stage run the same ops. Other stages must at least lack the same backends."""
        for rank, (stage, kernels, unavailable) in enumerate(ranks):
            twin = next(index for index, other in enumerate(ranks) if other[0] == stage)
            if kernels != ranks[twin][1]:
                own, theirs = (
                    sorted(set(a) - set(b)) for a, b in ((kernels, ranks[twin][1]), (ranks[twin][1], kernels))
                )
                raise BindingError(f"rank {rank} bound {'; '.join(own)}, where rank {twin} bound {'; '.join(theirs)}")
            if differing := sorted(set(unavailable) ^ set(ranks[0][2])):
                raise BindingError(f"only one of ranks 0 and {rank} can use the backend {', '.join(differing)}")
