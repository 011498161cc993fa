"""Reading what an adapter does to the embedding and the head."""

import torch
from torch import Tensor

from polyport.errors import AdapterError
from polyport.lora.files import PeftConfig
from polyport.lora.modules import Module
from polyport.lora.sites import Sites
from polyport.lora.vocabulary import TokenPatch
from polyport.weights import Weight


def token_patches(
    sites: Sites, embedding: Module, head: Module, config: PeftConfig, size: int
) -> tuple[TokenPatch | None, TokenPatch | None]:
    tables = sites.tables
    if tables[0] is tables[1] and not config.saves_copy_of(embedding.stored_name):
        # What PEFT writes into a tied embedding shows in the head.
        shared = {kind: each for kind, each in embedding.tensors.items() if kind in ("weight", "tokens", "new_rows")}
        head = Module(head.stored_name, shared | head.tensors)
    if not embedding.tensors.keys() & {"weight", "new_rows"} and "weight" in head.tensors:
        if tables[0] is tables[1] and not config.saves_copy_of(head.stored_name):
            embedding = Module(embedding.stored_name, embedding.tensors | {"weight": head.tensors["weight"]})
        elif size != tables[0].shape[0]:
            raise AdapterError(f"it resizes {head.stored_name} to {size} tokens, but not {embedding.stored_name}")
    trained = config.trained_tokens(embedding.stored_name)
    return (
        _token_patch(tables[0], embedding, config, size, trained, sites.max_rank, is_head=False),
        _token_patch(
            tables[1],
            head,
            config,
            size,
            config.trained_tokens(head.stored_name) or trained,
            sites.max_rank,
            is_head=True,
        ),
    )


def _token_patch(
    base: Weight, module: Module, config: PeftConfig, size: int, trained: list[int] | None, max_rank: int, is_head: bool
) -> TokenPatch | None:
    known, width = base.shape
    resized = size != known
    if "bias" in module.tensors or ("b_bias" in module.tensors and not is_head):
        raise AdapterError(f"{module.stored_name} has a bias, and the base model's has none")
    if not module.tensors.keys() & {"weight", "new_rows"}:  # a head with no rows for added tokens never emits them
        size = min(size, known)
    patch = TokenPatch(size, *_replaced_rows(base, module, size, trained))
    found = module.low_rank(config, *((-1, width) if is_head else (width, -1)), max_rank)
    if found:
        a, b, scaling = found
        by_token, by_channel = (b, a * scaling) if is_head else (a.T, b.T * scaling)
        if len(by_token) not in (size, known):
            raise AdapterError(f"{module.stored_name} is adapted for {len(by_token)} tokens, and the model has {size}")
        by_token = torch.nn.functional.pad(by_token, (0, 0, 0, size - len(by_token)))
        gain, shift = module.take("magnitude", (size if is_head else width,)), module.take("b_bias", (size,))
        if gain is not None:
            squares = []
            for at, rows in base.blocks(torch.arange(size)):
                whole = patch.embed(torch.arange(at.start, at.stop), rows.cpu()).float() + by_token[at] @ by_channel
                squares.append(whole.square().sum(int(is_head)))
            gain = gain / (torch.cat(squares) if is_head else torch.stack(squares).sum(0)).sqrt()
        by_token, by_channel = (each.to(base.dtype).contiguous() for each in (by_token, by_channel))
        patch = TokenPatch(*patch[:3], by_token, by_channel, gain, None if shift is None else shift * scaling)
    return patch if patch.tensors or resized else None


def _replaced_rows(
    base: Weight, module: Module, size: int, trained: list[int] | None
) -> tuple[Tensor, Tensor] | tuple[()]:
    """The ids and rows that differ from the base model's. A saved table often has few or none."""
    known, width = base.shape
    ids, rows = torch.empty(0, dtype=torch.int64), torch.empty(0, width, dtype=base.dtype)
    if (saved := module.take("weight", (size, width), base.dtype)) is not None:
        differs = [
            (own != saved[at].to(own.device)).any(1).cpu() for at, own in base.blocks(torch.arange(min(size, known)))
        ]
        ids = torch.cat([*differs, torch.ones(max(size - known, 0), dtype=torch.bool)]).nonzero()[:, 0]
        rows = saved[ids]
    elif (added := module.take("new_rows", (size - known, width), base.dtype)) is not None:
        ids, rows = torch.arange(known, size), added
    if (tokens := module.take("tokens", (len(trained or ()), width), base.dtype)) is not None:
        if not (trained and all(type(each) is int and 0 <= each < size for each in trained)):
            raise AdapterError(f"trainable_token_indices must be token ids below {size}")
        others = ~torch.isin(ids, torch.tensor(trained))
        ids, order = torch.cat([ids[others], torch.tensor(trained)]).sort()
        rows = torch.cat([rows[others], tokens])[order]
    return (ids, rows) if len(ids) else ()
