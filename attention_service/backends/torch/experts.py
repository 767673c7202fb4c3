"""Experts in a device's memory, in the nodes' layout, and their products in plain torch ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from attention_service.backends.torch.activations import activated
from attention_service.backends.torch.panels import PanelMatrix, device_table, plain_product
from attention_service.memory.panel_layouts import LAYOUTS, PANEL_ROWS, Layout
from attention_service.ops import Routing
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.gating import Gating


@dataclass(frozen=True, slots=True)
class ExpertMatrix:
    type: str
    rows: int
    columns: int
    at: int  # in bytes, from the start of its expert

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.type]

    def panel_bytes(self, columns: int) -> int:
        return columns // self.layout.block_columns * self.layout.block_bytes

    def rows_bytes(self, rows: int) -> int:
        return -(-rows // PANEL_ROWS) * self.panel_bytes(self.columns)

    @property
    def end(self) -> int:
        return self.at + self.rows_bytes(self.rows)


@dataclass(frozen=True, slots=True)
class ExpertForm:
    """What the experts of a layer have in common. Each is its three matrices, end to end."""

    gate: ExpertMatrix
    up: ExpertMatrix
    down: ExpertMatrix
    gating: Gating

    @classmethod
    def of(cls, layer: ExpertLayer) -> "ExpertForm":
        gate = ExpertMatrix(layer.gate.type, layer.gate.shape[1], layer.gate.shape[2], 0)
        up = ExpertMatrix(layer.up.type, layer.up.shape[1], gate.columns, gate.end)
        down = ExpertMatrix(layer.down.type, up.columns, up.rows, up.end)
        return cls(gate, up, down, layer.gating)

    @property
    def matrices(self) -> tuple[ExpertMatrix, ExpertMatrix, ExpertMatrix]:
        return self.gate, self.up, self.down

    @property
    def width(self) -> int:
        return self.up.rows

    @property
    def inputs(self) -> tuple[ExpertMatrix, ...]:
        return (self.gate, self.up) if self.gating.has_gate else (self.up,)

    @property
    def nbytes(self) -> int:
        return self.down.end

    def strip_bytes(self, width: int) -> int:
        down = -(-self.down.rows // PANEL_ROWS) * self.down.panel_bytes(width)
        return sum(matrix.rows_bytes(width) for matrix in self.inputs) + down

    def strip_parts(
        self, expert: Tensor, strip: Tensor, first: int, width: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs the bytes of a strip with their places in a whole expert, which come first."""
        if width == self.width:
            yield expert, strip
            return
        for matrix in self.inputs:
            start = matrix.at + matrix.rows_bytes(first)
            size = matrix.rows_bytes(width)
            yield expert[start : start + size], strip[:size]
            strip = strip[size:]
        panels = expert[self.down.at :].view(-1, self.down.panel_bytes(self.width))
        columns = slice(self.down.panel_bytes(first), self.down.panel_bytes(first + width))
        yield panels[:, columns], strip.view(len(panels), -1)


@dataclass(frozen=True, slots=True)
class ExpertVectors:
    """Of all of a layer's experts. Each is none, or one for each matrix."""

    biases: tuple[Tensor, ...] = ()  # [experts, rows]
    scales: tuple[Tensor, ...] = ()  # [experts]

    @classmethod
    def of(cls, layer: ExpertLayer, device: torch.device) -> "ExpertVectors":
        return cls(
            tuple(torch.from_numpy(bias.floats()).to(device) for bias in layer.biases),
            tuple(torch.from_numpy(scales).to(device) for scales in layer.scale_values()),
        )


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """Some of a layer's experts."""

    form: ExpertForm
    memory: Tensor  # uint8 [slots, bytes of an expert]
    slots: Tensor  # int32 [experts], negative for those that are elsewhere
    vectors: ExpertVectors


@dataclass(frozen=True, slots=True)
class Products:
    """A layer's work in progress. A pair is a token and one of its choices."""

    hidden: Tensor
    routing: Routing
    outputs: Tensor  # [pairs, hidden], before their weights; zeros for experts that are elsewhere
    groups: tuple[Tensor, Tensor] | None = None  # the pairs by expert, and where each one's start


@dataclass(frozen=True, slots=True)
class NodeSums:
    """In the host's pinned memory."""

    values: Tensor  # [tokens, hidden]
    rows: Tensor | None = None  # int32 [tokens], each one's row there or -1; by default its own


class ExpertOps(Protocol):
    def start(self, hidden: Tensor, routing: Routing, experts: int, in_parts: bool) -> Products:
        """Exactly one `multiply` must follow, unless the work is `in_parts`."""

    def multiply(self, products: Products, stack: ExpertStack) -> None:
        """Computes the pairs whose expert is in the stack."""

    def total(self, products: Products, nodes: NodeSums | None) -> Tensor:
        """Each token's weighted sum, with the nodes' part."""


def _product(x: Tensor, stack: ExpertStack, role: int, expert: int, slot: int) -> Tensor:
    matrix = stack.form.matrices[role]
    panels = stack.memory[slot, matrix.at : matrix.end]
    panels = panels.view(1, -1, matrix.panel_bytes(matrix.columns))
    table = device_table(matrix.type, panels.device)
    y = plain_product(x, PanelMatrix(matrix.type, 1, matrix.rows, matrix.columns, panels, table))
    vectors = stack.vectors
    if vectors.scales:
        y = y * vectors.scales[role][expert]
    return y + vectors.biases[role][expert] if vectors.biases else y


class PlainExpertOps:
    """In f32. They read the choices on the host, so no graph can hold them."""

    def start(self, hidden: Tensor, routing: Routing, experts: int, in_parts: bool) -> Products:
        return Products(hidden, routing, hidden.new_zeros(routing.ids.numel(), hidden.shape[1]))

    def multiply(self, products: Products, stack: ExpertStack) -> None:
        ids = products.routing.ids
        slots = stack.slots.tolist()
        for expert in ids.unique().tolist():
            slot = slots[expert]
            if slot < 0:
                continue
            [pairs] = torch.where(ids.flatten() == expert)
            x = products.hidden[pairs // ids.shape[1]]
            gating = stack.form.gating
            up = _product(x, stack, 1, expert, slot)
            gate = _product(x, stack, 0, expert, slot) if gating.has_gate else up
            middle = activated(gating.activation.name.lower(), gate, up, gating.limits)
            products.outputs[pairs] = _product(middle, stack, 2, expert, slot)

    def total(self, products: Products, nodes: NodeSums | None) -> Tensor:
        weights = products.routing.weights
        outputs = products.outputs.view(*weights.shape, products.hidden.shape[1])
        sums = torch.bmm(weights[:, None], outputs)[:, 0]
        if nodes is None:
            return sums
        values = nodes.values
        if nodes.rows is not None:
            values = values[nodes.rows].where(nodes.rows[:, None] >= 0, 0)
        return sums + values.to(sums.device)
