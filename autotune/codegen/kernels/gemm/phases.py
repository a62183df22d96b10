"""A transposed convolution as products that meet none of the zeros between its input's pixels.

The output's pixels fall into as many phases as the stride has steps. Each phase is a plain convolution of the input
with some of the taps. Phases with equally many taps read the same window, so they are the columns of one product, whose
epilogue interleaves them.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, Expr, Tensor, compute, reductions, substitute, total
from autotune.operators.task import Task
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest

_NO_CHANNELS = 8  # what a phase with no taps sums over: the shortest k that every core takes


@dataclass(frozen=True)
class _Phases:
    """Some of those along one side. Phase `p` has the taps `p`, `p + period` and so on."""

    side: int
    kernel: int
    stride: int
    dilation: int
    before: int  # cut from the output's start
    after: int  # cut from its end, less what is added there
    first: int = 0
    count: int = 0

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def taps(self) -> int:
        return ceil_div(max(0, self.kernel - self.first), self.period) if self.first < self.period else 0

    def by_taps(self) -> list["_Phases"]:
        singles = (replace(self, first=phase) for phase in range(self.stride))
        runs = (list(run) for _, run in itertools.groupby(singles, lambda each: each.taps))
        return [replace(run[0], count=len(run)) for run in runs]

    def _offset(self, phase: int) -> int:
        """From a pixel's own place. Where stride and dilation share a factor, the later phases fill the gaps."""
        return phase % self.period * self.dilation + phase // self.period

    @property
    def _offsets(self) -> list[int]:
        return [self._offset(phase) for phase in range(self.first, self.first + self.count)]

    @property
    def _start(self) -> int:
        return -((max(self._offsets) - self.before) // self.stride)

    @property
    def steps(self) -> int:
        """The window's positions: every one at which some phase lies in the output."""
        beyond = ((self.kernel - 1) * self.dilation - self.after - min(self._offsets)) // self.stride
        return self.side + max(beyond - self._start, 1 - lowest(self.side))

    def source(self, step: Axis, tap: Axis) -> Expr:
        spacing = self.dilation * self.period // self.stride
        return step + tap * spacing + (self._start - (tap.extent - 1) * spacing)

    def tap(self, phase: Axis, tap: Axis) -> Expr:
        return phase + (tap.extent - 1 - tap) * self.period + self.first

    def place(self, step: Axis, phase: Axis) -> Expr:
        own = phase + self.first
        offset = own * self.dilation
        if self.first + self.count > self.period:
            offset = own % self.period * self.dilation + own // self.period
        return step * self.stride + offset + (self._start * self.stride - self.before)


def _sides(task: Task) -> list[_Phases]:
    ends = (cut - added for cut, added in zip(task.pad[2:], task.output_pad, strict=True))
    return list(map(_Phases, (task.h, task.w), task.kernel, task.stride, task.dilation, task.pad, ends))


def _product(task: Task, name: str, down: _Phases, across: _Phases) -> Contraction:
    (x, w, *_), output = task.definition.inputs, task.definition.output
    image, row, column, group, channel = output.axes
    has_taps = bool(down.taps and across.taps)
    steps, phases = (Axis(down.steps), Axis(across.steps)), (Axis(down.count), Axis(across.count))
    depth = (down.taps, across.taps, x.shape[-1]) if has_taps else (1, 1, _NO_CHANNELS)
    r, s, c = k_axes = tuple(map(Axis, depth, ("tap_y", "tap_x", "channel")))
    columns = (*phases, Axis(channel.extent))

    def read(tensor: Tensor, *indices: Expr) -> Access:
        """With no taps, both operands are read beyond their channels, where they are zero."""
        return tensor[indices if has_taps else (*indices[:-1], indices[-1] + tensor.shape[-1])]

    def weight(group: Axis, y: Axis, x: Axis, channel: Axis, r: Axis, s: Axis, c: Axis) -> Expr:
        return read(w, group, channel, down.tap(y, r), across.tap(x, s), c)

    packed = compute(name, [axis.extent for axis in (group, *columns, *k_axes)], w.dtype, weight)
    a = read(x, image, down.source(steps[0], r), across.source(steps[1], s), group, c)
    b = packed[group, *columns, *k_axes]
    assert output.body is not None
    [shares], product = reductions(output.body), total(a * b, *k_axes)
    beyond = phases[0] // down.count + phases[1] // across.count  # not zero in a tile's columns past the last
    return Contraction(
        (replace(output, body=substitute(output.body, {shares: product})),),
        product,
        Operand(a, (group,), (image, *steps), k_axes),
        Operand(b, (group,), columns, k_axes),
        packed=((packed, None),),
        places=(
            (row, down.place(steps[0], phases[0])),
            (column, across.place(steps[1], phases[1])),
            (channel, columns[2] + beyond * channel.extent),
        ),
    )


@lru_cache(maxsize=256)
def exact_products(task: Task) -> tuple[Contraction, ...]:
    """One where the stride divides the kernel. The first has the most taps, and each writes its own pixels."""
    pairs = itertools.product(*(side.by_taps() for side in _sides(task)))
    return tuple(_product(task, f"w_phases{number}", *pair) for number, pair in enumerate(pairs))


@lru_cache(maxsize=256)
def filled_products(task: Task) -> tuple[Contraction, ...]:
    """One in place of several, with the kernel filled up to a multiple of the stride. None where that gains nothing."""
    sides = [replace(side, count=side.stride) for side in _sides(task)]
    if len(exact_products(task)) == 1 or any(side.period < side.stride for side in sides):
        return ()
    return (_product(task, "w_phases", *sides),)
