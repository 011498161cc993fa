"""How many ranks there are, and the place of each. Rank 0 is the user's process."""

from dataclasses import dataclass

from polyport.errors import OptionError
from polyport.options import EngineOptions


@dataclass(frozen=True)
class Layout:
    """A stage has one rank for each shard of the heads. Shard t * sequence + s is place s of tensor shard t.

    A replica's ranks run from its last stage to its first, so the one that schedules also samples.
    """

    tensor: int
    sequence: int
    stages: int
    replicas: int
    rank: int = 0

    @classmethod
    def of(cls, options: EngineOptions, rank: int = 0) -> "Layout":
        sizes = options.tensor_parallel_size, options.ulysses_sequence_parallel_size, options.pipeline_parallel_size
        return cls(*sizes, options.data_parallel_size, rank)

    @property
    def shards(self) -> int:
        return self.tensor * self.sequence

    @property
    def replica_size(self) -> int:
        return self.shards * self.stages

    @property
    def size(self) -> int:
        return self.replica_size * self.replicas

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.shards % self.stages

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def replica(self) -> int:
        return self.rank // self.replica_size

    @property
    def leads(self) -> bool:
        """It schedules its replica's steps."""
        return not self.rank % self.replica_size


def stage_sizes(layers: int, stages: int, partition: str | None) -> list[int]:
    """By default the last stage has the fewest, since it also has the head."""
    if stages > layers:
        raise OptionError(f"pipeline_parallel_size is {stages}, and this model's layers make at most {layers} stages")
    if partition is None:
        return [layers // stages + (stage < layers % stages) for stage in range(stages)]
    sizes = [int(each) if each.strip().isdecimal() else 0 for each in partition.split(",")]
    if len(sizes) != stages or min(sizes) < 1 or sum(sizes) != layers:
        raise OptionError(
            f"pipeline_layer_partition must be {stages} positive counts that add up to {layers}, not {partition!r:.80}"
        )
    return sizes
