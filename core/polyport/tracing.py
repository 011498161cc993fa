"""To `torch.compile`, a chain is one opaque operator. Its kernels are looked up when it runs, as in any step."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_serials = count(2)  # the compiler treats 0 and 1 as constants
_known: WeakValueDictionary[int, Any] = WeakValueDictionary()


def serial_number(chain_or_batch: object) -> int:
    """Operators take only tensors and numbers."""
    _known[number := next(_serials)] = chain_or_batch
    return number


@torch.library.custom_op("polyport::chain", mutates_args=["tensors"])
def run_chain(chain: int, batch: int, tensors: list[Tensor]) -> Tensor:
    """That it may overwrite its inputs also keeps a chain in its place when it only writes the cache."""
    result = _known[chain].run(_known[batch], *tensors)[-1]
    return result.clone() if _result_width(chain) else result.new_empty((len(result), 0))


@run_chain.register_fake
def _(chain: int, batch: int, tensors: list[Tensor]) -> Tensor:
    last = _known[chain].ops[-1]
    return tensors[0].new_empty(
        (tensors[0].shape[0], _result_width(chain)), dtype=getattr(last, "output_dtype", last.dtype)
    )


def _result_width(chain: int) -> int:
    last = _known[chain].ops[-1]
    return getattr(last, "out_features", getattr(last, "width", 0))
