"""The ops on histories and entries, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.choosing import best_of, left_out, weighted_scores
from attention_service.backends.torch.states import History
from attention_service.backends.torch.step import StepTensors, parts_of
from attention_service.ops import UNGROUPED, Past
from moesplit._kernels import PAGE_TOKENS


class TorchPastOps:
    step: StepTensors

    def _look_back(self, rows: Past, tokens: slice, ages: range) -> Tensor:
        history: History = rows.history
        steps = torch.arange(ages.start, ages.stop, ages.step, device=rows.values.device)
        return history.look_back(rows.values, self.step.states, tokens, steps)

    def remember(self, rows: Past) -> None:
        data = rows.history.data
        writes = self.step.states.writes.long() % len(data)  # so -1 is the spare one
        for part in parts_of(range(len(rows.values))):
            data.index_copy_(0, writes[part], self._look_back(rows, part, range(data.shape[1])))

    def convolve(self, rows: Past, taps: Tensor, dilation: int) -> Tensor:
        taps = taps.view(-1, rows.values.shape[1])
        ages = range((len(taps) - 1) * dilation, -1, -dilation)
        parts = parts_of(range(len(rows.values)))
        sums = [(self._look_back(rows, part, ages) * taps).sum(1) for part in parts]
        return functional.silu(torch.cat(sums))

    def pool(
        self, values: Past, logits: Past | None, biases: Tensor | None, ratio: int, overlaps: bool
    ) -> Tensor:
        def members(rows: Tensor) -> Tensor:
            if not overlaps:
                return rows
            earlier, later = rows.chunk(2, 2)
            return torch.cat([earlier[:, :ratio], later[:, ratio:]], 1)

        ages = range((ratio << overlaps) - 1, -1, -1)
        oldest_first = torch.arange(ages.start, -1, -1, device=values.values.device)[:, None]
        means = []
        for part in parts_of(range(len(values.values))):
            positions = self.step.positions[part, None]
            rows = members(self._look_back(values, part, ages))
            scores = torch.zeros_like(rows)
            if logits and biases is not None:
                offsets = biases.view(ratio, -1).repeat(1 + overlaps, 1)
                scores = members(self._look_back(logits, part, ages) + offsets)
            shares = scores.masked_fill(oldest_first > positions[:, None], -torch.inf).softmax(1)
            means.append((rows * shares).sum(1).masked_fill((positions + 1) % ratio > 0, 0))
        return torch.cat(means)

    def store_entries(self, x: Tensor, entries: Slots) -> None:
        is_early = (self.step.positions + 1) % entries.ratio > 0
        entries.write(entries.slots_of(self.step.slots).masked_fill(is_early, entries.count), x)

    def previous_rows(self, rows: Past) -> Tensor:
        return self._look_back(rows, slice(None), range(1, 2))[:, 0]

    def previous_entries(self, entries: Slots) -> Tensor:
        step = self.step
        before = (step.positions - 1).clamp(0)
        pages = step.page_table.index_select(0, step.table_starts + before // PAGE_TOKENS)
        rows = entries.read(pages * PAGE_TOKENS + before % PAGE_TOKENS)[0]
        return rows.masked_fill(step.positions[:, None] == 0, 0)

    def choose_entries(
        self, q: Tensor, weights: Tensor | None, entries: Slots, top_k: int
    ) -> Tensor:
        return best_of(weighted_scores(self.step, q, weights, entries), top_k)

    def compressed_attention(
        self,
        q: Tensor,
        recent: Past,
        entries: Slots | None,
        chosen: Tensor | None,
        scale: float,
        sinks: Tensor,
    ) -> Tensor:
        heads = q.unflatten(1, (len(sinks), -1)) * scale
        ages = range(recent.history.rows + 1)

        def attend(rows: slice, earlier: Tensor, is_hidden: Tensor) -> Tensor:
            latest = self._look_back(recent, rows, ages)
            is_missing = torch.arange(len(ages), device=q.device) > self.step.positions[rows, None]
            logits = [
                (heads[rows] @ latest.mT).masked_fill(is_missing[:, None], -torch.inf),
                (heads[rows] @ earlier.T).masked_fill(is_hidden[:, None], -torch.inf),
                sinks[:, None].expand(len(latest), -1, 1),
            ]
            shares = torch.cat(logits, 2).softmax(2).split([len(ages), len(earlier), 1], 2)
            return torch.flatten(shares[0] @ latest + shares[1] @ earlier, 1)

        if entries is None:
            nothing = q.new_zeros(len(q), 0, dtype=torch.bool)
            parts = parts_of(range(len(q)))
            return torch.cat([attend(rows, recent.values[:0], nothing[rows]) for rows in parts])
        results = []
        for places, slots, parts in self.step.sequences(entries):
            [earlier] = entries.read(slots)
            for rows in parts:
                lasts = (self.step.positions[rows] + 1) // entries.ratio - 1
                is_hidden = places > lasts[:, None]
                if chosen is not None:
                    is_hidden = is_hidden | left_out(chosen[rows], places, lasts, UNGROUPED)[:, 0]
                results.append(attend(rows, earlier, is_hidden))
        return torch.cat(results)
