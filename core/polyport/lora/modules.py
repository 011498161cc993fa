"""An adapter's tensors, sorted by the module of the base model that each belongs to."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from polyport.checkpoint.tensors import renamed
from polyport.errors import AdapterError
from polyport.lora.files import PeftConfig
from polyport.weights import Shape

_KINDS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "weight",
    **{f"{holder}{kind}": kind for holder in ("base_layer.", "modules_to_save.", "") for kind in ("weight", "bias")},
    "original_module.weight": "unused",
}
_KEY = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _KINDS))})")
_NEW_ROWS = ("input_embeddings", "output_embeddings")


@dataclass
class Module:
    stored_name: str
    """As the adapter's config knows it."""
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def take(self, kind: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor | None:
        """-1 in the shape matches any size."""
        if (tensor := self.tensors.get(kind)) is None:
            return None
        if tensor.ndim != len(shape) or any(n not in (-1, own) for n, own in zip(shape, tensor.shape, strict=True)):
            wanted = str(shape).replace("-1", "any")
            raise AdapterError(
                f"{self.stored_name} has a tensor of shape {tuple(tensor.shape)}, where the base model needs {wanted}"
            )
        return tensor.to(dtype)

    def low_rank(
        self, config: PeftConfig, rows: int, columns: int, max_rank: int
    ) -> tuple[Tensor, Tensor, float] | None:
        """A, B and their product's factor."""
        if not self.tensors.keys() & {"a", "b", "b_bias", "magnitude"}:
            return None
        a = self.take("a", (-1, columns))
        if a is None or not len(a) or (b := self.take("b", (rows, len(a)))) is None:
            raise AdapterError(f"{self.stored_name} needs both lora_A and lora_B")
        if len(a) > max_rank:
            raise AdapterError(f"{self.stored_name} has rank {len(a)}: raise max_lora_rank, which is {max_rank}")
        return a, b, config.scaling(self.stored_name, len(a))

    def refuse(self, kinds: Iterable[str]) -> None:
        if self.tensors.keys() & set(kinds):
            raise AdapterError(f"it replaces the weight of {self.stored_name}: only the embedding and the head may be")


def place_of(key: str, renames: Mapping[str, str], tables: tuple[str, str]) -> tuple[str, str, str]:
    """The module as our model names it and as the adapter does, and the kind of tensor."""
    if key in _NEW_ROWS:
        module = tables[_NEW_ROWS.index(key)]
        return module, module, "new_rows"
    if not (match := _KEY.fullmatch(key)):
        raise AdapterError(f"its tensor {key:.200} is of a kind that is not supported")
    return renamed(match[1] + ".", renames)[:-1], match[1], _KINDS[match[2]]


def vocabulary_of(shapes: Mapping[str, Shape], renames: Mapping[str, str], tables: tuple[str, str], base: int) -> int:
    """The count of tokens that its requests may use. Of tied tables, PEFT may have saved only the head."""
    places = ((place_of(key, renames, tables), shape) for key, shape in shapes.items())
    rows = {(name, kind): shape[0] for (name, _, kind), shape in places if shape}
    if (added := rows.get((tables[0], "new_rows"))) is not None:
        return rows.get((tables[0], "weight"), base + added)
    return rows.get((tables[0], "weight"), rows.get((tables[1], "weight"), base))
