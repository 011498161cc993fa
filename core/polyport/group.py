"""Some ranks that talk over `torch.distributed`. No default group is made, so engines do not disturb each other."""

from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import distributed_c10d as c10d

FOREVER = 365 * 24 * 3600.0


class Group:
    """On a device with its own queue, every call returns once it is queued. Tensors must be contiguous."""

    def __init__(self, backend: str, store: distributed.Store, name: str, rank: int, size: int, seconds: float) -> None:
        """`name` is the same on all its ranks, and `seconds` is the longest that this rank waits for the others."""
        self.rank, self.size = rank, size
        # `new_group` needs a default group, of which a process has one. A backend's own class needs none, but has no
        # public way to be found by name, and its constructor differs by vendor. This is what `new_group` calls.
        self.raw, _ = c10d._new_process_group_helper(
            size, rank, [], c10d.Backend(backend), store, c10d.GroupName(name), timeout=timedelta(seconds=seconds)
        )
        c10d._world.pg_group_ranks[self.raw] = {each: each for each in range(size)}

    def all_reduce(self, x: Tensor) -> Tensor:
        self.raw.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        self.raw.broadcast(x, root).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """End to end along the first axis."""
        gathered = x.new_empty((self.size * len(x), *x.shape[1:]))
        self.raw._allgather_base(gathered, x).wait()
        return gathered

    def reduce_scatter(self, x: Tensor) -> Tensor:
        own = x.new_empty((len(x) // self.size, *x.shape[1:]))
        self.raw._reduce_scatter_base(own, x).wait()
        return own

    def all_to_all(self, x: Tensor) -> Tensor:
        received = torch.empty_like(x)
        self.raw.alltoall_base(received, x, [], []).wait()
        return received

    def send(self, x: Tensor, to: int) -> None:
        self.raw.send([x], to, 0).wait()

    def receive(self, x: Tensor, source: int) -> Tensor:
        self.raw.recv([x], source, 0).wait()
        return x

    def abort(self) -> None:
        """Ends device kernels that wait for a rank which is gone."""
        self.raw.abort()

    def close(self) -> None:
        distributed.destroy_process_group(self.raw)
        del self.raw
