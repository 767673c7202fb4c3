"""The experts' ops on Triton kernels. None reads a value on the host, so graphs can hold them."""

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from attention_service.backends.torch.experts import ExpertMatrix, ExpertStack, NodeSums, Products
from attention_service.backends.torch.panels import device_table
from attention_service.backends.torch.tiles import (
    Tiles,
    cell_shape,
    default_tiles,
    interpreter_tiles,
    matvec_registers,
)
from attention_service.backends.triton.experts import kernels
from attention_service.backends.triton.kernels.matmul import DOT_TYPES, dot_type, processors_of
from attention_service.memory.panel_layouts import RUN_COLUMNS
from attention_service.ops import Routing

_GATE, _UP, _DOWN = range(3)
# By the pairs in a tile. The larger is for experts with more than so many tokens, on average. Both
# give each thread a run of 32 weights to decode. With fewer, the loop is full of barriers.
_GROUPED_TILES = {16: Tiles(32, 128, 4, 2), 128: Tiles(128, 64, 8, 2)}
_MANY_TOKENS = 24
_MOST_TURNS = 8  # programs that share an expert's tiles, which only a popular one has so many of
_SORTED_PAIRS = 1024  # at a time
_SUMMED_COLUMNS = 256


def _matrix_options(stack: ExpertStack, role: int, top_k: int) -> dict[str, Any]:
    """What both kernels take, for gate and up together, for up alone or for down."""

    def table_of(matrix: ExpertMatrix) -> Tensor | None:
        return device_table(matrix.type, stack.memory.device)

    form = stack.form
    matrix = form.matrices[role]
    biases = stack.vectors.biases or (None, None, None)
    scales = stack.vectors.scales or (None, None, None)
    options: dict[str, object] = {
        "memory": stack.memory,
        "slots": stack.slots,
        "table": table_of(matrix),
        "bias": biases[role],
        "scale": scales[role],
        "up_table": None,
        "up_scale": None,
        "up_bias": None,
        "SHARED": 1,
        "STRIDE": form.nbytes,
        "HEIGHT": matrix.rows,
        "COLUMNS": matrix.columns,
        "AT": matrix.at,
        "L": matrix.layout,
        "enable_fp_fusion": True,
    }
    if role == _DOWN:
        return options
    options["SHARED"] = top_k
    options["ACTIVATION"] = form.gating.activation.name.lower()
    options["GATE_LIMIT"], options["UP_LIMIT"] = form.gating.limits
    if role == _UP:
        return options
    return options | {
        "up_table": table_of(form.up),
        "up_scale": scales[_UP],
        "up_bias": biases[_UP],
        "UP_AT": form.up.at,
        "UP_L": form.up.layout,
    }


def _tile_options(tiles: Tiles) -> dict[str, int]:
    return {
        "ROWS": tiles.rows,
        "STEP": tiles.columns,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def _matvec(x: Tensor, out: Tensor, ids: Tensor, stack: ExpertStack, role: int) -> None:
    matrix = stack.form.matrices[role]
    top_k = ids.shape[1]
    if x.is_cpu:
        tiles = interpreter_tiles(matrix.rows, matrix.columns)
    else:
        rows = top_k * matrix.rows
        tiles = default_tiles(matrix.layout, rows, matrix.columns, 1, processors_of(x.device))
        # These hold a cell of any layout, so up's may differ from gate's.
        tiles = replace(tiles, rows=max(tiles.rows, 8), columns=max(tiles.columns, RUN_COLUMNS))
    options = _matrix_options(stack, role, top_k) | _tile_options(tiles)
    options["LANES"], options["WIDTH"] = cell_shape(matrix.layout)
    layouts = [matrix.layout]
    if role == _GATE:
        options["UP_LANES"], options["UP_WIDTH"] = cell_shape(stack.form.up.layout)
        layouts.append(stack.form.up.layout)
    registers = max(matvec_registers(layout, 1) for layout in layouts)
    grid = triton.cdiv(matrix.rows, tiles.rows), ids.numel()
    kernels.pair_matvec[grid](x, out, ids, **options, maxnreg=registers)


def _grouped(x: Tensor, out: Tensor, products: Products, stack: ExpertStack, role: int) -> None:
    assert products.groups
    matrix = stack.form.matrices[role]
    tokens, top_k = products.routing.ids.shape
    experts = len(stack.slots)
    pairs = max(_GROUPED_TILES) if tokens * top_k > _MANY_TOKENS * experts else min(_GROUPED_TILES)
    tiles = interpreter_tiles(matrix.rows, matrix.columns) if x.is_cpu else _GROUPED_TILES[pairs]
    turns = min(triton.cdiv(tokens, 2 * pairs), _MOST_TURNS)
    kernels.grouped_matmul[triton.cdiv(matrix.rows, tiles.rows), turns, experts](
        x,
        out,
        *products.groups,
        **_matrix_options(stack, role, top_k),
        **_tile_options(tiles),
        PAIRS=pairs,
        DOT=DOT_TYPES[dot_type(x.device)],
    )


class TritonExpertOps:
    def start(self, hidden: Tensor, routing: Routing, experts: int, in_parts: bool) -> Products:
        """So few pairs that they seldom share an expert are multiplied one by one, unsorted."""
        hidden = hidden.contiguous()
        routing = Routing(routing.ids.contiguous(), routing.weights.contiguous())
        tokens, top_k = routing.ids.shape
        pairs = tokens * top_k
        if not in_parts and pairs <= max(top_k, experts // 2):
            return Products(hidden, routing, hidden.new_empty(pairs, hidden.shape[1]))
        order = routing.ids.new_empty(pairs)
        starts = routing.ids.new_empty(experts + 1)
        kernels.group_pairs[experts,](routing.ids, order, starts, pairs, _SORTED_PAIRS)
        outputs = hidden.new_zeros(pairs, hidden.shape[1], dtype=dot_type(hidden.device))
        return Products(hidden, routing, outputs, (order, starts))

    def multiply(self, products: Products, stack: ExpertStack) -> None:
        outputs = products.outputs
        if not len(outputs):
            return
        middle = outputs.new_empty(len(outputs), stack.form.width)
        first = _GATE if stack.form.gating.has_gate else _UP
        for x, out, role in (products.hidden, middle, first), (middle, outputs, _DOWN):
            if products.groups:
                _grouped(x, out, products, stack, role)
            else:
                _matvec(x, out, products.routing.ids, stack, role)

    def total(self, products: Products, nodes: NodeSums | None) -> Tensor:
        """The kernel reads the nodes' sums in place. A copy could wait behind those of experts."""
        weights = products.routing.weights
        tokens, hidden = products.hidden.shape
        out = torch.empty_like(products.hidden)
        if tokens:
            kernels.sum_pairs[tokens, triton.cdiv(hidden, _SUMMED_COLUMNS)](
                products.outputs,
                weights,
                nodes and nodes.values,
                nodes and nodes.rows,
                out,
                weights.shape[1],
                hidden,
                _SUMMED_COLUMNS,
            )
        return out
