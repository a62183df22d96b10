"""Transposed convolutions, and windows over volumes. Channels come first, and weights are as ONNX holds them.

A volume's convolution is that of its slices, with the kernel's depth as more channels, so it is a tuned product.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from autotune.language.expr import Axis, Expr, Reduce, as_float, call, total
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.networks.products import as_2d
from autotune.operators.conv2d_transpose import source_of
from autotune.spec.dtypes import DTYPES
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest, variables


class Slide(NamedTuple):
    """How a window moves along one side."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    output_pad: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def steps(self, side: int, ceil: bool = False) -> int:
        """With `ceil`, the last window may hang over the padding, but must start before it."""
        room = side + self.before + self.after - self.reach
        count = room // self.stride + 1
        if ceil:
            count = ceil_div(room, self.stride) + 1
            count -= (count - 1) * self.stride >= side + self.before
        if lowest(count) < 1:
            raise ValueError(f"the kernel spans {self.reach}, more than a side of {lowest(side)} with its padding")
        return count

    def spread(self, side: int) -> int:
        """The side of a transposed convolution's result."""
        length = (side - 1) * self.stride + self.reach - self.before - self.after + self.output_pad
        if lowest(length) < 1:
            raise ValueError(f"pads of {self.before} and {self.after} leave no output of a side of {lowest(side)}")
        return length

    def source(self, step: Axis, tap: Axis) -> Expr:
        return step * self.stride + tap * self.dilation - self.before


def _reshaped(graph: Graph, x: Value, *shape: int) -> Value:
    return graph.view(x, lambda array: array.reshape(shape))


def _permuted(graph: Graph, x: Value, *order: int) -> Value:
    return graph.view(x, lambda array: array.transpose(order))


def window_keys(slides: Sequence[Slide]) -> dict[str, Any]:
    """As a two-dimensional workload has them."""
    _, stride, dilation, before, after, _ = zip(*slides, strict=True)
    return {"stride": as_2d(stride), "pad": as_2d(before, 0) + as_2d(after, 0), "dilation": as_2d(dilation)}


def slides_in(keys: Mapping[str, Any], kernel: Sequence[int]) -> list[Slide]:
    """The reverse, for a kernel with one side or two."""
    return list(map(Slide, as_2d(kernel), keys["stride"], keys["dilation"], keys["pad"], keys["pad"][2:]))[
        -len(kernel) :
    ]


def whole_product(graph: Graph, product: Node) -> Value:
    """A matrix product or a convolution of whole numbers, summed exactly, as a `compute` node."""
    (x, w), settings = product.inputs[:2], product.settings

    def of_matrices(left: Readable, right: Readable, *at: Axis) -> Expr:
        k = Axis(x.shape[-1])
        return total(left[(*at[:-1], k)] * right[(*at[: len(w.shape) - 2], at[-1], k)], k)

    def of_images(left: Readable, right: Readable, image: Axis, channel: Axis, *steps: Axis) -> Expr:
        c, *taps = map(Axis, w.shape[1:])
        source = c if settings["groups"] == 1 else channel // (w.shape[0] // settings["groups"]) * w.shape[1] + c
        at = map(Slide.source, slides_in(settings, w.shape[2:]), steps, taps)
        return total(left[image, source, *at] * right[channel, c, *taps], *taps, c)

    return graph.compute([x, w], product.output.shape, "int32", of_images if product.op == "conv2d" else of_matrices)


def _check(x: Value, w: Value, bias: Value | None, groups: int, ci: int, co: int) -> None:
    if len(w.shape) != len(x.shape) or x.shape[1] != ci or groups < 1 or w.shape[0] % groups:
        raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit an input of shape {x.shape}")
    if bias and bias.shape != (co,):
        raise ValueError(f"a bias of shape {bias.shape} does not fit {co} channels")


def conv_transpose(graph: Graph, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], groups: int) -> Value:
    """In one to three dimensions, with `w[ci, co / groups, *kernel]`."""
    (n, _, *sides), (ci, each, *kernel) = x.shape, w.shape
    _check(x, w, bias, groups, ci, each * groups)
    if len(slides) == 3:
        return _volume_transpose(graph, x, w, bias, slides, groups)
    w = _permuted(graph, _reshaped(graph, w, groups, ci // groups, each, math.prod(kernel)), 0, 2, 1, 3)
    w = _reshaped(graph, w, groups * each, ci // groups, *kernel)
    shape = (n, groups * each, *map(Slide.spread, slides, sides))
    keys, extra = window_keys(slides), as_2d([slide.output_pad for slide in slides], 0)
    return graph.add("conv2d_transpose", [x, w, bias, None], shape, output_pad=extra, groups=groups, **keys)


def _volume_transpose(
    graph: Graph, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], groups: int
) -> Value:
    """Each slice makes its share of several, and those that overlap are added."""
    (n, ci, depth, *sides), deep, co = x.shape, slides[0], w.shape[1] * groups
    slices = _reshaped(graph, _permuted(graph, x, 0, 2, 1, 3, 4), n * depth, ci, *sides)
    flat = conv_transpose(graph, slices, _reshaped(graph, w, ci, -1, *w.shape[3:]), None, slides[1:], groups)
    shares = _reshaped(graph, flat, n, depth, co, deep.kernel, *flat.shape[2:])

    def element(shares: Readable, *rest: Any) -> Expr:
        *biases, image, z, y, x, channel = rest
        turn = Axis(ceil_div(deep.reach, deep.stride))
        source, tap, miss = source_of(z + deep.before, turn, deep.stride, deep.dilation)
        share = shares[image, source, channel, tap, y, x]
        summed = total(share if deep.dilation == 1 else call("where", miss < 1, share, 0.0), turn)
        return summed + biases[0][channel] if biases else summed

    shape = (n, deep.spread(depth), *flat.shape[2:], co)
    return _permuted(graph, graph.compute([shares, *filter(None, [bias])], shape, flat.dtype, element), 0, 4, 1, 2, 3)


def conv3d(graph: Graph, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], groups: int) -> Value:
    """With `w[co, ci / groups, *kernel]`."""
    (n, ci, _, *sides), deep, co = x.shape, slides[0], w.shape[0]
    _check(x, w, bias, groups, w.shape[1] * groups, co)
    depth, *size = map(Slide.steps, slides, x.shape[2:])

    def element(volume: Readable, image: Axis, z: Axis, y: Axis, x: Axis, channel: Axis, tap: Axis) -> Expr:
        return volume[image, channel, deep.source(z, tap), y, x]

    stacked = graph.compute([x], (n, depth, *sides, ci, deep.kernel), x.dtype, element)
    slices = _permuted(graph, _reshaped(graph, stacked, n * depth, *sides, ci * deep.kernel), 0, 3, 1, 2)
    inputs = [slices, _reshaped(graph, w, co, -1, *w.shape[3:]), bias, None]
    flat = graph.add("conv2d", inputs, (n * depth, co, *size), groups=groups, **window_keys(slides[1:]))
    return _permuted(graph, _reshaped(graph, flat, n, depth, co, *size), 0, 2, 1, 3, 4)


def pool(graph: Graph, x: Value, slides: Sequence[Slide], kind: str, ceil: bool, p: int = 2) -> Value:
    """Of any type and rank. `kind` is max, mean, mean_padded, which counts the padding too, or the `p`-norm, norm."""
    sides, dtype = x.shape[2:], DTYPES[x.dtype]
    if ceil and variables(*sides):
        raise ValueError("this pool can round up only where the sides are fixed")

    def taps_of(steps: Sequence[Axis], padded: bool) -> tuple[tuple[Axis, ...], list[Expr], Expr]:
        """The axes of a window, where they read, and whether that counts."""
        taps = tuple(Axis(slide.kernel) for slide in slides)
        at = list(map(Slide.source, slides, steps, taps))
        ends = ((-s.before * padded, side + s.after * padded) for s, side in zip(slides, sides, strict=True))
        inside = ((index >= low) & (index < end) for index, (low, end) in zip(at, ends, strict=True))
        return taps, at, reduce(operator.and_, inside)

    def element(volume: Readable, image: Axis, channel: Axis, *steps: Axis) -> Expr:
        taps, at, inside = taps_of(steps, padded=False)
        if kind == "max":
            least = -math.inf if dtype.is_float else dtype.limits[0]
            return Reduce(call("where", inside, volume[image, channel, *at], least), taps, "maximum")
        if kind == "norm":
            return total(abs(volume[image, channel, *at]) ** p, *taps) ** (1 / p)
        counted, _, counts = taps_of(steps, padded=kind == "mean_padded")
        return total(volume[image, channel, *at], *taps) / total(as_float(counts), *counted)

    size = [slide.steps(side, ceil) for slide, side in zip(slides, sides, strict=True)]
    return graph.compute([x], (*x.shape[:2], *size), x.dtype, element)
