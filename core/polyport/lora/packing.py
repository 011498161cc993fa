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
    if unknown := sorted(modules.keys() - {*tables, *(part.module for part in sites.parts)}):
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
    table, kept = (
        np.array(entries, np.int64),
        [matrices, *(each for patch in patches if patch for each in patch.tensors)],
    )
    if not all(each.sum(dtype=torch.float32).isfinite() for each in kept):
        raise AdapterError(f"its weights are not all finite in {model.dtype}")
    outline = [[getattr(each, "shape", each) for each in patch or ()] for patch in patches]
    digest = sha256(table.tobytes() + repr(outline).encode())
    for each in kept:
        digest.update(each.flatten().view(torch.uint8).numpy().data)
    return Packed(digest.digest(), matrices, table, *patches)


def _matrices(part: Part, module: Module, config: PeftConfig, max_rank: int) -> tuple[Tensor, Tensor]:
    """A, and B transposed with any gain and shift below it."""
    module.refuse(("weight", "tokens"))
    linear, width = part.linear, len(part.columns)
    found = module.low_rank(config, part.module_rows, linear.op.in_features, max_rank)
    a, b, scaling = found or (torch.empty(0, linear.op.in_features), torch.empty(part.module_rows, 0), 0.0)
    b = b.index_select(0, part.rows).mul_(scaling * linear.op.scale)
    vectors = {kind: module.take(kind, (part.module_rows,)) for kind in ("magnitude", "bias", "b_bias")}
    if not (own := {kind: each[part.rows] for kind, each in vectors.items() if each is not None}):
        return a, b.T
    if "bias" in own and not linear.op.bias:
        raise AdapterError(f"{module.stored_name} has a bias, and the base model's has none")
    gain, old_bias = torch.ones(width), torch.zeros(width)
    if linear.op.bias:
        old_bias = linear.weights["bias"].data[part.columns.start : part.columns.stop].float().cpu()
    if "magnitude" in own:
        weight = linear.weights["weight"]
        left, right = (each.to(weight.data.device) for each in (b / linear.op.scale, a))
        norms = [rows.float().addmm(left[at], right).norm(dim=1) for at, rows in weight.blocks(part.columns)]
        gain = own["magnitude"] / torch.cat(norms).cpu()
    shift = (own.get("bias", old_bias) - gain * old_bias + gain * scaling * own.get("b_bias", 0)) * linear.op.scale
    return a, torch.cat([b.T * gain, gain[None] - 1, shift[None]])
