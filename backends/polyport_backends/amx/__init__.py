"""The CPU backend's linear layers, experts and prompt attention, with Intel's AMX tiles doing the products."""

from collections.abc import Iterator
from typing import ClassVar

import torch

from polyport.batch import RowKind
from polyport.ops import MatrixOp
from polyport.platform import Platform
from polyport.quantization import FP8
from polyport.registry.kernel import Kernel, Limits, Ops
from polyport.registry.rules import ALL_ROWS
from polyport_backends.amx.tiles import BLOCK, multiply, multiply_transposed
from polyport_backends.cpu import experts, prefill, products
from polyport_backends.cpu.experts import contract_panel, expand_panel
from polyport_backends.cpu.operands import HAS_BYTE_PRODUCTS
from polyport_backends.cpu.prefill import attend_tile
from polyport_backends.cpu.products import multiply_panel
from polyport_backends.cpu.vectors import HAS_PAIR_PRODUCTS, Address


def _multiply_panel_on_tiles(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    multiply_panel(arguments[0], task, scratch, like, stored, multiply)


def _expand_on_tiles(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    expand_panel(arguments[0], task, scratch, like, stored, multiply)


def _contract_on_tiles(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    contract_panel(arguments[0], task, scratch, like, stored, multiply)


def _attend_on_tiles(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    attend_tile(arguments[0], task, scratch, like, stored, multiply, multiply_transposed)


class _OnTiles(Kernel):
    limits: ClassVar[Limits] = {"dtype": (torch.bfloat16,)}

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if not HAS_PAIR_PRODUCTS:
            yield "needs AVX-512 BF16 for the edges that do not fill a tile"
        weights = {op.quantization.dtype for op in ops if isinstance(op, MatrixOp) and op.quantization}
        if FP8 in weights:
            yield "has no tiles for FP8 weights"
        if torch.int8 in weights and not HAS_BYTE_PRODUCTS:
            yield "needs VNNI, whose layout of int8 it shares"


class Product(_OnTiles, products.Product):
    function = _multiply_panel_on_tiles
    rows = ALL_ROWS[2:]  # fewer run at the speed of memory either way
    rows_at_once = BLOCK


class MixExperts(_OnTiles, experts.MixExperts):
    products = (_expand_on_tiles, _contract_on_tiles)
    rows = Product.rows
    rows_at_once = BLOCK


class PromptAttention(_OnTiles, prefill.PromptAttention):
    function = _attend_on_tiles
    kinds = RowKind.PROMPT


class DenseAttention(_OnTiles, prefill.DenseAttention):
    function = _attend_on_tiles


KERNELS = (Product, MixExperts, PromptAttention, DenseAttention)
