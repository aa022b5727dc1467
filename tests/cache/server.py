"""A small stand-in for an engine: one layer's pages, its requests, and what each step must give."""

import torch

from quantdock.cache import RECENT_TOKENS, reference
from quantdock.cache.calibration import Observations
from quantdock.cache.layout import RowLayout
from quantdock.cache.state import CacheState
from quantdock.weight.packing import unpack_bits


def decode_rows(rows, layout, maps):
    """The keys and values in rows or copies [heads, tokens, bytes]."""
    end = layout.row_bytes - 8
    codes = unpack_bits(rows[..., :end], layout.bits).unflatten(-1, (2, -1))
    scales = rows[..., end : end + 4].contiguous().view(torch.float16).float()[..., None]
    mapped = (codes - (2**layout.bits - 1) / 2) * scales.abs()
    keys, values = (
        mapping.undo(mapped[:, :, side] + scales[:, :, side].signbit() * mapping.anchor[:, None])
        for side, mapping in enumerate(maps)
    )
    return keys, values


class Heads:
    """Keys and values as models have them: biased, uneven, and with a first token far away."""

    def __init__(self, heads, group, size, bias=10.0, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.heads, self.group, self.size = heads, group, size
        self.means = [self.normal(heads, size) * scale for scale in (bias, 1)]
        self.spreads = [(self.normal(heads, size) * 0.5).exp() for _ in range(2)]
        self.firsts = [self.normal(heads, size) * 3 for _ in range(2)]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def draw(self, tokens, opens_text):
        sides = [self.normal(tokens, self.heads, self.size) * spread for spread in self.spreads]
        for side, mean, first in zip(sides, self.means, self.firsts, strict=True):
            side[: int(opens_text)] += first
            side += mean
        return self.normal(tokens, self.heads * self.group, self.size), *sides

    def maps(self, width):
        seen = Observations(self.heads, self.size)
        for _ in range(8):
            queries, keys, values = (part.transpose(0, 1) for part in self.draw(200, True))
            seen.add_rows(keys, values, opens_text=True)
            seen.add_queries(queries)
        return seen.fit(width, "the layer")


class Server:
    def __init__(self, kernel, bits, heads, scoring=None, dtype=torch.float16, **sizes):
        self.kernel, self.heads, self.dtype, device = kernel, heads, dtype, kernel.device
        self.scoring = scoring or reference.Scoring(heads.size**-0.5)
        self.layout = RowLayout.of(bits, heads.size)
        self.maps = heads.maps(self.layout.width)
        self.state = CacheState(self.layout, heads.heads, heads.size, device)
        self.state.load(self.maps)
        self.state.keep_copies(sizes.get("copies", 1024))
        self.block_size, blocks = sizes.get("tiles", 1) * kernel.block_size, sizes.get("blocks", 64)
        # Never zeroed, and full of NaN scales. Another layer's pages lie between ours.
        shape = blocks, 2, heads.heads, self.block_size, self.layout.row_bytes
        self.pages = torch.full(shape, 255, dtype=torch.uint8, device=device)[:, 1]
        self.free = (torch.randperm(blocks - 1, generator=heads.generator) + 1).tolist()
        self.blocks, self.history = {}, {}

    def length(self, request):
        return len(self.history[request][0]) if request in self.history else 0

    def rewind(self, request, length):
        self.history[request] = [side[:length] for side in self.history[request]]

    def slots(self, request, first, stop):
        blocks = self.blocks.setdefault(request, [])
        while len(blocks) * self.block_size < stop:
            blocks.append(self.free.pop())
        size = self.block_size
        return [blocks[at // size] * size + at % size for at in range(first, stop)]

    def rows(self, request):
        pages = self.kernel.in_rows(self.pages[self.blocks[request]].cpu(), self.layout)
        return pages.transpose(0, 1).flatten(1, 2)[:, : self.length(request)]

    def stored(self, request):
        return decode_rows(self.rows(request), self.layout, self.maps)

    def true(self, request):
        return tuple(side.transpose(0, 1).float() for side in self.history[request])

    def step(self, counts, padding=0, forks=None, **options):
        """``counts`` gives requests' new tokens. Returns each one's queries and outputs.

        ``forks`` names, for a new request, the one whose blocks it starts with.
        """
        drawn, slots = [], []
        for request, count in counts.items():
            if parent := (forks or {}).get(request):
                self.blocks[request] = list(self.blocks[parent])
                self.history[request] = self.history[parent]
            length = self.length(request)
            drawn.append([part.to(self.dtype) for part in self.heads.draw(count, length == 0)])
            slots += self.slots(request, length, length + count)
            old = self.history.get(request, [part[:0] for part in drawn[-1][1:]])
            self.history[request] = [*map(torch.cat, zip(old, drawn[-1][1:], strict=True))]
        # Side by side, as a fused projection leaves them.
        fused = torch.cat([torch.cat(parts, 1) for parts in drawn])
        fused = torch.nn.functional.pad(fused, (0, 0, 0, 0, 0, padding), value=torch.nan)
        self.inputs = fused.to(self.kernel.device).split([part.shape[1] for part in drawn[0]], 1)
        self.batch = self.describe(counts, padding)
        self.new_slots = torch.tensor(slots + [-1] * padding, device=self.kernel.device)
        output = torch.full_like(self.inputs[0], torch.nan).contiguous()
        self.kernel.step(self, output, **options)
        outputs = output[: len(slots)].cpu().float().split(list(counts.values()))
        return {
            request: (parts[0].transpose(0, 1), result.transpose(0, 1))
            for request, parts, result in zip(counts, drawn, outputs, strict=True)
        }

    def describe(self, counts, padding):
        width = max(len(self.blocks[request]) for request in counts)
        table = [(self.blocks[request] + [0] * width)[:width] for request in counts]
        starts = torch.tensor([0, *counts.values()] + [0] * padding).cumsum(0).tolist()
        lengths = [self.length(request) for request in counts] + [0] * padding
        parts = starts, lengths, table + [[0] * width] * padding
        return [torch.tensor(part, dtype=torch.int32, device=self.kernel.device) for part in parts]

    def expected(self, request, queries, copied=None, seen=None):
        """``copied`` says which positions have copies. All do by default."""
        stored, true = self.stored(request), self.true(request)
        if copied is not None:
            true = [a.where(copied[:, None], b) for a, b in zip(true, stored, strict=True)]
        return reference.attend(queries, stored, self.scoring, tuple(true), seen)

    def check(self, results, **options):
        """A position read from the wrong place, at 4 bits, is several times this error."""
        for request, (queries, output) in results.items():
            expected = self.expected(request, queries, **options)
            assert error(output, expected, self) < 0.02, request


def error(output, expected, server):
    """The worst token's, relative to the spread of the outputs, not to their shared mean."""
    mean = server.maps.values.mean.repeat_interleave(server.heads.group, 0)[:, None]
    size = (expected - mean).norm(dim=(0, 2))
    worst = ((output - expected).norm(dim=(0, 2)) / size).max()
    assert worst.isfinite()
    return float(worst)


def last(count, length):
    return torch.arange(length) >= length - min(count, RECENT_TOKENS)
