"""Rank 0's share of a model, with no other rank started: enough to bind it and explain that."""

from types import SimpleNamespace

from polyport.engine.startup import Alone
from polyport.layers.model import Model
from polyport.options import EngineOptions
from polyport.parallel.layout import Layout
from polyport.parallel.splitting import check_layout, split_model
from polyport.parallel.world import StepGroups


class FirstRank(Alone):
    def __init__(self, options: EngineOptions) -> None:
        self._options = options

    def split(self, model: Model) -> None:
        check_layout(model, self._options)
        layout = Layout.of(self._options)
        sizes = layout.shards, layout.sequence, layout.tensor, min(layout.stages, 2)
        groups = StepGroups(*(SimpleNamespace(rank=0, size=size) if size > 1 else None for size in sizes))
        split_model(model, self._options, layout, groups)
