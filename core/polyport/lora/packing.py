"""From an adapter's tensors to what the device needs. Scaling, DoRA and biases are all settled here."""

from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.adapters import ALIGNMENT, Entry
from polyport.errors import AdapterError
from polyport.lora.files import AdapterFiles, PeftConfig
from polyport.lora.modules import Module, place_of, vocabulary_of
from polyport.lora.sites import Part, Sites
from polyport.lora.token_tables import token_patches
from polyport.lora.vocabulary import TokenPatch
from polyport.platform import Platform


class Packed(NamedTuple):
    """In host memory."""

    digest: bytes
    matrices: Tensor
    entries: np.ndarray
    """For each part of the model, with offsets into `matrices`."""
    embedding: TokenPatch | None
    head: TokenPatch | None

    @property
    def patch_bytes(self) -> int:
        return sum(each.nbytes for patch in (self.embedding, self.head) if patch for each in patch.tensors)


def pack(files: AdapterFiles, sites: Sites, platform: Platform) -> Packed:
    model, config, tensors = sites.model, files.config(), files.tensors()
    tables, modules = model.token_tables, dict[str, Module]()
    for key, tensor in tensors.items():
        name, stored_name, kind = place_of(key, model.renames, tables)
        modules.setdefault(name, Module(stored_name)).tensors[kind] = tensor
    if not modules:
        raise AdapterError("it has no tensors")
    if unknown := sorted(modules.keys() - {*tables, *sites.modules}):
        raise AdapterError(f"it changes {modules[unknown[0]].stored_name:.200}, which is no layer here that takes LoRA")

    entries, blocks, size = [], [], 0
    for part in sites.parts:
        a, b = _matrices(part, modules.get(part.module, Module(part.module)), config, sites.max_rank)
        offsets = []
        for matrix in (a, b):
            offsets.append(size)
            blocks.append((size, matrix))
            size += matrix.numel() - matrix.numel() % -ALIGNMENT
        entries.append(Entry(offsets[0], offsets[1], len(a), int(len(b) > len(a))))
    matrices = platform.host_buffer(size * model.dtype.itemsize).zero_().view(model.dtype)
    for offset, matrix in blocks:
        matrices[offset : offset + matrix.numel()].view(matrix.shape).copy_(matrix)

    size = vocabulary_of(
        {key: tuple(each.shape) for key, each in tensors.items()}, model.renames, tables, model.vocabulary
    )
    embedding, head = (modules.get(name, Module(name)) for name in tables)
    patches = token_patches(sites, embedding, head, config, size)
    kept = [matrices, *(each for patch in patches if patch for each in patch.tensors)]
    if not all(each.sum(dtype=torch.float32).isfinite() for each in kept):
        raise AdapterError(f"its weights are not all finite in {model.dtype}")
    return Packed(_digest(config, tensors), matrices, np.array(entries, np.int64), *patches)


def _digest(config: PeftConfig, tensors: dict[str, Tensor]) -> bytes:
    """Of the whole adapter, whatever share of it this rank keeps."""
    digest = sha256(repr(config.honoured).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def _matrices(part: Part, module: Module, config: PeftConfig, max_rank: int) -> tuple[Tensor, Tensor]:
    """This rank's share of A, and of B transposed with any gain and shift below it."""
    module.refuse(("weight", "tokens"))
    linear, width, weight = part.linear, len(part.rows), part.linear.weights["weight"]
    whole, (own_rows, own_columns) = weight.whole or weight, weight.share
    found = module.low_rank(config, part.module_rows, whole.shape[1], max_rank)
    a, b, scaling = found or (torch.empty(0, whole.shape[1]), torch.empty(part.module_rows, 0), 0.0)
    own_a, b = a if own_columns is None else _picked(a.T, own_columns).T, _picked(b, part.rows) * scaling
    vectors = {kind: module.take(kind, (part.module_rows,)) for kind in ("magnitude", "bias", "b_bias")}
    if not (own := {kind: _picked(each, part.rows) for kind, each in vectors.items() if each is not None}):
        return own_a, b.T * linear.op.scale
    if "bias" in own and not linear.op.bias:
        raise AdapterError(f"{module.stored_name} has a bias, and the base model's has none")
    gain, old_bias = torch.ones(width), torch.zeros(width)
    if linear.op.bias:
        old_bias = linear.weights["bias"].data[part.columns].float().cpu()
    if "magnitude" in own:
        rows = (torch.arange(whole.shape[0]) if own_rows is None else own_rows)[part.columns]
        left, right = (each.to(whole.data.device) for each in (b, a))
        norms = [block.float().addmm(left[at], right).norm(dim=1) for at, block in whole.blocks(rows)]
        gain = own["magnitude"] / torch.cat(norms).cpu()
    shift = own.get("bias", old_bias) - gain * old_bias + gain * scaling * own.get("b_bias", 0)
    if own_columns is not None and own_columns[0] != 0:  # of a sum over ranks, only the first adds biases
        shift = torch.zeros(width)
    return own_a, torch.cat([b.T * gain * linear.op.scale, gain[None] - 1, shift[None] * linear.op.scale])


def _picked(tensor: Tensor, rows: Tensor) -> Tensor:
    """Zeros for -1."""
    picked = tensor.index_select(0, rows.clamp(min=0))
    picked[rows < 0] = 0
    return picked
