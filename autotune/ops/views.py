"""Runs kernels that take the layouts of their arrays at run time, so that views need no copy."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from autotune.execute.arrays import Array, Kind
from autotune.execute.arrays.base import Span
from autotune.execute.executor import Executor
from autotune.language.expr import LONGEST_STRIDE, view_unit
from autotune.ops.repeats import remember
from autotune.runtime.base import Device
from autotune.spec.integers import dense_strides
from autotune.spec.sizes import Sizes


class View(NamedTuple):
    """What an array's shape and strides say. Where it starts is known only in a call."""

    name: str
    dense: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; none if a kernel cannot take them
    itemsize: int
    alignment: int  # that its start needs, in bytes
    end: int  # the bytes that it reaches over

    @staticmethod
    def of(name: str, array: Array, kind: Kind, dtype: str) -> "View":
        shape, size = tuple(array.shape), array.dtype.itemsize
        dense, unit = dense_strides(shape), view_unit(shape[-1], dtype) * size
        axes = zip(shape, kind.byte_strides(array), dense, strict=True)
        *outer, last = steps = [step if length > 1 else own * size for length, step, own in axes]
        fits = last == size and all(0 < step <= LONGEST_STRIDE * size and not step % unit for step in outer)
        end = size + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
        return View(name, dense, tuple(step // size for step in steps) if fits else None, size, unit, end)

    def like(self, name: str) -> "View":
        """Of a new array of its shape."""
        return self._replace(name=name, strides=self.dense)


class ViewCall:
    """For arrays of the same shapes and strides. `views` are those of the first inputs, and then of the output."""

    def __init__(self, kind: Kind, device: Device, views: Sequence[View], bind: Callable[[Sizes], Executor]) -> None:
        self._kind, self._device, self._views, self._bind = kind, device, views, bind
        self._executors: dict[tuple[int | None, ...], Executor] = {}

    def run(self, inputs: list[Array], shape: tuple[int, ...], out: Array) -> Array:
        kind, like = self._kind, inputs[0]
        target = None if out is None else self._span(out, self._views[-1])
        if out is not None and (kind.is_cuda or not target):
            kind.check_out(out)
        spans = list(map(self._span, inputs, self._views[:-1]))
        if target:
            for position in self._overlapped(inputs, spans, out):
                inputs[position] = kind.snapshot(inputs[position])
                if position < len(spans):
                    spans[position] = None
        offsets = tuple([span and span.offset for span in (*spans, target)])
        executor = self._executors.get(offsets) or self._executor(offsets)
        for position, span in enumerate(spans):
            inputs[position] = span or inputs[position]
        if target:
            return executor.run_into(kind, like, inputs, target)
        return executor.run(kind, like, inputs, shape, out)

    def _span(self, array: Array, view: View) -> Span | None:
        """None if it has to be copied."""
        if not view.strides:
            return None
        span = self._kind.span(array, 0, view.end, self._device)
        return None if span.offset % view.alignment else span

    def _overlapped(self, inputs: list[Array], spans: list[Span | None], out: Array) -> Iterator[int]:
        """The inputs that may share bytes with `out`. One that is neither a span nor dense is copied in any case."""
        memory, start = self._kind.address(out)
        for position, array in enumerate(inputs):
            own, first = self._kind.address(array)
            nbytes = self._views[position].end if position < len(spans) and spans[position] else array.nbytes
            if own == memory and start - nbytes < first < start + self._views[-1].end:
                yield position

    def _executor(self, offsets: tuple[int | None, ...]) -> Executor:
        return remember(self._executors, offsets, self._bind(layout_of(self._views, offsets)))


def layout_of(views: Sequence[View], offsets: Sequence[int | None]) -> Sizes:
    """The values of the kernel's variables. With no offset, an array is a dense copy."""
    sizes: dict[str, int] = {}
    for view, offset in zip(views, offsets, strict=True):
        strides = view.dense if offset is None else view.strides or ()
        sizes.update(zip(_variables(view.name, len(strides)), ((offset or 0) // view.itemsize, *strides), strict=False))
    return sizes


@cache
def _variables(name: str, rank: int) -> tuple[str, ...]:
    return f"{name}.start", *(f"{name}.{axis}" for axis in range(rank - 1))
