"""The running softmax of a register tile's rows."""

import math
from functools import partial

import numpy as np

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.problem import LEAST_TOTAL, LOG2_E, Parts
from autotune.codegen.kernels.attention.weighing import Store, Weighing
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, Point
from autotune.codegen.targets import ptx
from autotune.codegen.tiles.block_reduce import across_lanes
from autotune.codegen.tiles.registers import Fragment, RegisterTile
from autotune.codegen.tiles.vectors import small_exp2
from autotune.spec.index import ALWAYS, Index, below

_HEADROOM = 8  # doublings by which a weight may exceed one, so that a peak that grows a little rescales nothing


def weighing(b: Builder, work: Work, sums: RegisterTile, lanes: int, is_lazy: bool = False) -> Weighing:
    return Softmax(b, work, sums, lanes, is_lazy) if work.tiling.problem.has_softmax else Weighing(b, work, sums)


class Softmax(Weighing):
    def __init__(self, b: Builder, work: Work, sums: RegisterTile, lanes: int, is_lazy: bool) -> None:
        """`lanes` are those of a fragment of scores. A lazy one needs CUDA."""
        super().__init__(b, work, sums)
        self._is_lazy, rows = is_lazy, sums.count(0)
        # With 16 bits, one multiply-add scales a product and takes off the peak, which then counts doublings.
        self._scale = self._problem.scale * LOG2_E if self._problem.scale and self._problem.size == 2 else None
        self._lowest = ir.Literal(-1e30 if self._scale else float(np.finfo(np.float32).min))
        self._peaks, self._decays = (b.registers(name, ir.FLOAT, rows) for name in ("peaks", "decays"))
        self._totals = b.registers("totals", ir.Type("float32", lanes), rows, zeroed=True)  # lanes shorten the chain
        for i in b.unrolled("i", rows):
            b.assign(self._peaks[i], self._lowest)

    def absorb(self, scores: RegisterTile, step: Index, is_first: bool = False) -> None:
        b, peaks, totals, key = self._b, self._peaks, self._totals, self._work.key(step)
        if not self._scale:
            self._score(scores, key)
        self._hide(scores, key, -math.inf)
        highs = self._highest(scores)
        for i in b.unrolled("i", peaks.size):
            high = b.let("high", ir.apply("mul", highs[i], ir.Literal(self._scale)) if self._scale else highs[i])
            peak = ir.apply("maximum", peaks[i], high)
            if self._is_lazy and not is_first:
                room = ir.apply("add", peaks[i], ir.Literal(_HEADROOM if self._scale else _HEADROOM / LOG2_E))
                peak = ir.apply("where", ir.apply("less", high, room), peaks[i], peak)
            peak = b.let("peak", peak)
            if not is_first:
                b.assign(self._decays[i], self._power(ir.apply("sub", peaks[i], peak)))
                b.assign(totals[i], ir.apply("mul", totals[i], self._decays[i]))
            b.assign(peaks[i], peak)
        scores.map(self._weight)
        for each in scores.by_rows():
            b.assign(totals[each.own_row], ir.apply("add", totals[each.own_row], each.value))

    def rescale(self) -> None:
        b, decays, guard = self._b, self._decays, ALWAYS
        if self._is_lazy:
            least = across_lanes("minimum", ir.join([decays[i] for i in range(decays.size)]))
            guard = below(0, b.index_from("has_risen", ptx.ANY_BELOW_ONE(least, returns=ir.Type("int32")), 2))
        with b.when(guard):
            self._sums.map(lambda each: ir.apply("mul", each.value, decays[each.own_row]))

    def finish(self, store: Store | None = None) -> None:
        b, work, sums = self._b, self._work, self._sums
        totals = b.registers("totals", ir.FLOAT, self._totals.size)
        for i in b.unrolled("i", totals.size):
            b.assign(totals[i], across_lanes("add", self._totals[i]))
        sums.meet_rows("add", ir.Literal(0), totals)
        if parts := work.tiling.parts:
            return self._write_parts(partial(self._write_statistics, parts, totals))
        for i in b.unrolled("i", totals.size):
            total = ir.apply("maximum", totals[i], ir.Literal(LEAST_TOTAL))
            b.assign(totals[i], ir.apply("reciprocal", total))
        self._write_output(lambda each: ir.apply("mul", each.value, totals[each.own_row]), store)

    def _write_statistics(self, parts: Parts, totals: ir.Memory, each: Fragment, point: Point) -> None:
        b, peak = self._b, self._peaks[each.own_row]
        with b.when(below(each.column, 1)):
            natural = ir.apply("mul", peak, ir.Literal(1 / LOG2_E)) if self._scale else peak
            Lowering(b).write(parts.peaks[parts.peaks.axes], point, natural)
            Lowering(b).write(parts.totals[parts.totals.axes], point, totals[each.own_row])

    def _highest(self, scores: RegisterTile) -> ir.Memory:
        b, rows, lowest = self._b, self._peaks.size, ir.Literal(-math.inf)
        chains, highs = b.registers("chains", self._totals.element, rows), b.registers("highs", ir.FLOAT, rows)
        for i in b.unrolled("i", rows):
            b.assign(chains[i], scores.fragment(i, i * 0).value)
            for j in b.unrolled("j", scores.count(1) - 1) if scores.count(1) > 1 else ():
                b.assign(chains[i], ir.apply("maximum", chains[i], scores.fragment(i, j + 1).value))
            b.assign(highs[i], across_lanes("maximum", chains[i]))
        scores.meet_rows("maximum", lowest, highs)
        return highs

    def _power(self, difference: ir.Value) -> ir.Value:
        power = difference if self._scale else ir.apply("mul", difference, ir.Literal(LOG2_E))
        return small_exp2(power) if self._b.device.is_cpu else ir.apply("exp2", power)

    def _weight(self, each: Fragment) -> ir.Value:
        peak = self._peaks[each.own_row]
        if not self._scale:
            return self._power(ir.apply("sub", each.value, peak))
        return self._power(ir.apply("fma", each.value, ir.Literal(self._scale), ir.apply("mul", peak, ir.Literal(-1))))
