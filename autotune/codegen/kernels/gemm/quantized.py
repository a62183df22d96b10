"""Rewrites a quantized product for the cores: as eight-bit operands that they multiply, or with codes to decode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from autotune.codegen.kernels.gemm.problem import Contraction, with_sum
from autotune.codegen.tiles.codes import (
    LARGEST_POWERS,
    RUN_WORDS,
    SIGNED_CENTRE,
    SIGNED_UNITS,
    SLICE,
    Coded,
    centre_of,
    per_word,
    signed_word,
)
from autotune.language.expr import Access, Axis, Expr, Reduce, Tensor, as_expr, call, compute, flat, substitute, total
from autotune.language.linear import linear_indices, stays_inside
from autotune.operators.quantization import EIGHT_BITS, FLOAT8, bits_of, code_at
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, power_of_two_in, round_up
from autotune.spec.sizes import highest, lowest

EXACT_TERMS = 512  # products of bytes, that a float32 adds up exactly
_LONGEST_STEP = 256  # of k, on tensor cores
_LINE_BYTES = 64


class Stored(NamedTuple):
    """A quantized weight as the task takes it."""

    codes: Tensor  # as bytes, in lines along k
    dtype: str
    scales: Tensor | None  # of groups; one for a whole line is the epilogue's
    zeros: Tensor | None
    group: int
    is_signed: bool = False  # once packed

    @property
    def has_factors(self) -> bool:
        return bool(self.scales or self.zeros)

    @property
    def offset(self) -> int:
        """That makes a code unsigned."""
        return centre_of(self.dtype, False)

    @property
    def centre(self) -> float:
        return SIGNED_CENTRE if self.is_signed else centre_of(self.dtype, self.has_factors)

    def word(self, line: Expr, places: Sequence[Expr]) -> Expr:
        """The codes at those places along k. Unless they are signed, the first is in the lowest bits."""
        values = 1 << bits_of(self.dtype)
        plain = (code_at(self.codes, "uint4" if values == 16 else "uint8", line, k) for k in places)
        codes = [(code + self.offset) % values if self.offset else code for code in plain]
        if self.is_signed:
            return signed_word(codes)
        return sum((code * values**at for at, code in enumerate(codes)), as_expr(0))

    def factors(self, line: Expr, group: Expr) -> tuple[Expr, Expr]:
        scale, zero = self.scales[line, group] if self.scales else as_expr(1.0), self.zeros and self.zeros[line, group]
        return scale, (self.centre - self.offset - (zero or 0)) * scale


def stored_weight(task: Task) -> Stored | None:
    if not task.values.get("weight_dtype"):
        return None
    inputs, problem = {each.name: each for each in task.definition.inputs}, Contraction.of(task.definition.output)
    lines = problem.batch * problem.n
    codes = replace(inputs["w"], shape=(lines, inputs["w"].size // lines), dtype="uint8")
    scales = inputs["scales"] if task.group else None
    return Stored(codes, task.weight_dtype, scales, inputs.get("zeros"), task.group or problem.k)


def with_codes(task: Task, stored: Stored, device: DeviceInfo) -> Contraction:
    """On a CPU, the core goes on with `in_code_panels`."""
    problem = Contraction.of(task.definition.output)
    working = problem.b.dtype
    if working in EIGHT_BITS and not device.is_cpu and (working != FLOAT8 or device.has_fp8 or not device.has_mma):
        return as_stored(task)
    dtype = "float32" if device.is_cpu else "float16" if working == FLOAT8 else working
    problem = with_float_input(problem, dtype)
    return problem if device.is_cpu else _in_runs(problem, stored, dtype, device)


def with_float_input(problem: Contraction, dtype: str) -> Contraction:
    """Eight-bit codes are widened by an earlier stage, which takes off their zero point."""
    x = problem.a.tensor
    if x.body is None and x.dtype not in EIGHT_BITS:
        return problem
    wide = replace(x, dtype=dtype) if x.body is not None else compute("widened", x.shape, dtype, lambda *at: x[at])
    return replace(problem, a=replace(problem.a, access=replace(problem.a.access, tensor=wide)), packed=((wide, None),))


@lru_cache(maxsize=256)
def as_stored(task: Task) -> Contraction:
    """Of eight-bit operands. x's zero point, times the sum of the weights that meet no padding, comes off later."""
    problem = Contraction.of(task.definition.output)
    centred, a, b = problem.a.tensor, problem.a, problem.b
    if centred.body is None:
        return problem
    read, zero = centred.body.children
    assert isinstance(read, Access)
    a = replace(a, access=replace(a.access, tensor=read.tensor))
    lines, taps, cuts = (*b.batch_axes, *b.axes), a.k_axes[:-1], _cut_taps(a.access, a.k_axes)

    def over(axes: Sequence[Axis], own: Sequence[Axis], expr: Expr) -> Expr:
        return substitute(expr, dict(zip(axes, own, strict=True)))

    axes = (*taps, *lines)
    sums = compute(
        "tap_sums", [a.extent for a in axes], "int32", lambda *own: over(axes, own, total(b.access, a.k_axes[-1]))
    )

    def inside(*own: Axis) -> Expr:
        term: Expr = over(lines, own[-len(lines) :], sums[axes])
        for (tap, _), before, after in zip(cuts.items(), own[::2], own[1::2], strict=False):
            term = call("where", (before <= tap) & (tap + after < tap.extent), term, 0)
        return total(term, *taps)

    counts = [each for pair in cuts.values() for each in pair]
    shape = [*(most + 1 for _, most in counts), *(axis.extent for axis in lines)]
    table = compute("inside_sums", shape, "int32", inside) if taps else sums
    correction = over(centred.axes[:1], a.axes[:1], zero) * table[*(count for count, _ in counts), *lines]
    return with_sum(replace(problem, a=a), problem.sum - correction, *dict.fromkeys((sums, table)))


def _cut_taps(access: Access, k_axes: Sequence[Axis]) -> dict[Axis, list[tuple[Expr, int]]]:
    """For each axis of taps that can leave the image: how many lie before it and after it, and the most that can."""
    cuts = {}
    for index, form, extent in zip(access.indices, linear_indices(access) or (), access.tensor.shape, strict=True):
        if not stays_inside([form], (extent,)):
            [tap] = (axis for axis in k_axes if axis in form.steps)
            step, first, last = form.steps[tap], *(substitute(index, {tap: as_expr(n)}) for n in (0, tap.extent - 1))
            beyond = (0 - first, -lowest(form.lowest)), (last - (extent - 1), highest(form.highest - (extent - 1)))
            limits = ((pixels, min(tap.extent, ceil_div(max(0, most), step))) for pixels, most in beyond)
            cuts[tap] = [
                (call("minimum", (call("maximum", p, 0) + step - 1) // step, most), most) for p, most in limits
            ]
    return cuts


def _normalized(
    problem: Contraction, stored: Stored, dtype: str = ""
) -> tuple[Contraction, Callable[[Expr, Expr, Expr], Expr]]:
    """The epilogue takes over each line's largest factor, so that 16-bit floats hold the rest whatever the scales.

    The function gives what is left of a line's and a group's scale (0) or shift (1).
    """
    groups, reach = Axis(ceil_div(problem.k, stored.group)), 1 << bits_of(stored.dtype) - 1

    power, unit = (LARGEST_POWERS[dtype], SIGNED_UNITS[dtype]) if stored.is_signed else (1, 1)

    def largest(line: Axis) -> Expr:
        scale, shift = stored.factors(line, groups)
        size = call("maximum", call("maximum", abs(scale), abs(shift) / reach), 1e-30)
        return Reduce(size / (power * unit) if stored.is_signed else size, (groups,), "maximum")

    most = compute("line_scales", stored.codes.shape[:1], "float32", largest)

    def factor(line: Expr, group: Expr, which: Expr) -> Expr:
        own = call("where", which < 1, *stored.factors(line, group)) / call("maximum", most[line], 1e-30)
        # In two steps, since a float cannot hold one over the unit.
        return call("where", which < 1, own / (power * unit) * power, own) if stored.is_signed else own

    return with_sum(problem, problem.sum * most[flat((*problem.b.batch_axes, *problem.b.axes))], most), factor


def _coded(
    problem: Contraction, stored: Stored, dtype: str, word: Access, position: Expr, **rest: object
) -> Contraction:
    b, centre = problem.b, stored.centre
    fields: dict = {"factors": (), "factor_tensor": None, "group": stored.group, "is_signed": stored.is_signed} | rest
    coded = Coded(
        word, b.batch_axes, b.axes, problem.a.k_axes, code_type=stored.dtype, decoded_type=dtype, centre=centre,
        position=position, **fields,
    )  # fmt: skip
    needed = filter(None, (word.tensor, coded.factor_tensor))
    return replace(problem, b=coded, packed=(*problem.packed, *((each, None) for each in needed)))


def _in_runs(problem: Contraction, stored: Stored, dtype: str, device: DeviceInfo) -> Contraction:
    """The layout of every core of a GPU, so that a weight is packed once for all sizes."""
    # A rounded shift moves its whole group one way, which only short groups of coarse codes can bear.
    is_narrow = stored.scales and stored.group <= _LONGEST_STEP and bits_of(stored.dtype) == 4
    stored = stored._replace(is_signed=bool(is_narrow and dtype in SIGNED_UNITS and device.has_mma))
    b, n, count = problem.b, problem.n, per_word(stored.dtype)
    batch, line, k, run = flat(b.batch_axes), flat(b.axes), flat(b.k_axes), count * RUN_WORDS

    def word(batch: Axis, line: Axis, at: Axis) -> Expr:
        first = at // RUN_WORDS * run + at % RUN_WORDS * 2
        return stored.word(
            batch * n + line, [first + (8 * pair + half) for half in (0, 1) for pair in range(count // 2)]
        )

    words = compute("words", (problem.batch, n, round_up(ceil_div(problem.k, count), _LINE_BYTES // 4)), "int32", word)
    place = words[batch, line, k // run * RUN_WORDS + k % 8 // 2], k % run // 8 + k % 2 * (count // 2)
    if not stored.has_factors:
        return _coded(problem, stored, dtype, *place)
    # Tensor cores need groups that divide their step, or are made of steps. Other groups are cut up to suit them.
    group = power_of_two_in(stored.group, _LONGEST_STEP) if stored.group % SLICE == 0 else stored.group
    group = group if stored.scales else round_up(problem.k, _LONGEST_STEP)
    problem, factor = _normalized(problem, stored, dtype)
    factors = compute(
        "factors",
        (problem.batch, ceil_div(problem.k, group), round_up(2 * n, 8)),
        dtype if is_narrow else "float32",
        lambda batch, at, both: factor(batch * n + both // 2, at * group // stored.group, both % 2),
    )
    both = tuple(factors[batch, k // group, 2 * line + which] for which in (0, 1))
    return _coded(problem, stored, dtype, *place, factors=both, factor_tensor=factors, group=group)


@lru_cache(maxsize=256)
def in_code_panels(problem: Contraction, stored: Stored, width: int) -> Contraction:
    """The layout of a CPU: `width` lines side by side. The last axis of k becomes spans, their words, and places."""
    a, b, n, count = problem.a, problem.b, problem.n, per_word(stored.dtype)
    *taps, last = a.k_axes
    length = last.extent if problem.sum.dtype.is_float else ceil_div(last.extent, ceil_div(last.extent, EXACT_TERMS))
    length = stored.group if stored.scales and stored.group % count == 0 else round_up(length, count)
    span, word, position = Axis(ceil_div(last.extent, length), "span"), Axis(length // count, "word"), Axis(count, "at")
    along, per_tap = flat((span, word, position)), span.extent * word.extent
    access = substitute(a.access, {last: along})
    assert isinstance(access, Access)
    problem = replace(problem, a=replace(a, access=access, k_axes=(*taps, span, word, position)))

    def element(batch: Axis, panel: Axis, at: Axis, within: Axis) -> Expr:
        first = at // per_tap * last.extent + at % per_tap * count
        return stored.word(batch * n + panel * width + within, [first + place for place in range(count)])

    panels, line = (problem.batch, ceil_div(n, width)), flat(b.axes)
    words = compute("words", (*panels, math.prod(tap.extent for tap in taps) * per_tap, width), "int32", element)
    panel, within = (flat(b.batch_axes), line // width), line % width
    place = words[*panel, flat((*taps, span, word)), within], position
    if not stored.has_factors:
        return _coded(problem, stored, "float32", *place, panel=width)
    groups, (problem, factor) = ceil_div(b.k, stored.group), _normalized(problem, stored)
    factors = compute(
        "factors",
        (*panels, groups, 2, width),
        "float32",
        lambda batch, panel, group, which, within: factor(batch * n + panel * width + within, group, which),
    )
    group = along // stored.group if stored.scales else as_expr(0)
    both = tuple(factors[*panel, group, which, within] for which in (0, 1))
    return _coded(problem, stored, "float32", *place, factors=both, factor_tensor=factors, panel=width)
