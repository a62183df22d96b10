"""Finds the large intermediates that the reference need not hold whole, and the slices to compute them in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.language.expr import Axis, External, Tensor, accesses, in_order, operands, reductions

Ranges = dict[Axis, range]  # the array for an expression has one dimension for each entry, in order
Following = dict[Axis, Axis]  # for an axis of the root, a tensor's own that is only ever read at it

SLICE_ELEMENTS = 1 << 21  # with fewer, threads wait for the interpreter; with more, malloc maps fresh pages for each


@dataclass(frozen=True, eq=False)
class Slicing:
    """A slice of `root` needs only the same slice of each of `members`, which nothing else reads."""

    root: Tensor
    members: dict[Tensor, Following]  # each after its sources, and the root last

    def windows(self) -> Iterator[Ranges]:
        """For each slice, the ranges of all the members' axes that are cut."""
        for cut in self._cuts({axis: range(axis.extent) for axis in self.members[self.root]}, self._arrays()):
            yield {own: cut[axis] for following in self.members.values() for axis, own in following.items()}

    @property
    def elements(self) -> int:
        """That the members hold in one slice, at most."""
        least = (tensor.size // math.prod(axis.extent for axis in own) for tensor, own in self.members.items())
        return sum(max(SLICE_ELEMENTS, each) for each in least)

    def _arrays(self) -> list[tuple[int, list[Axis]]]:
        """Of each member and each factor of its sums: the elements for one row, and the root's axes that it has."""
        arrays = []
        for tensor, following in self.members.items():
            factors = (each for node in reductions(tensor.body) for each in operands(node.body, "mul"))
            for axes in (tensor.axes, *(factor.free_axes for factor in factors)):
                rest = math.prod(axis.extent for axis in axes if axis not in following.values())
                rest *= 1 if axes is tensor.axes else 2  # a factor is gathered, and then transposed
                arrays.append((rest, [axis for axis, own in following.items() if own in axes]))
        return arrays

    def _cuts(self, ranges: Ranges, arrays: list[tuple[int, list[Axis]]]) -> Iterator[Ranges]:
        large = (axes for rest, axes in arrays if rest * math.prod(len(ranges[a]) for a in axes) > SLICE_ELEMENTS)
        axis = next((axis for axes in large for axis in axes if len(ranges[axis]) > 1), None)
        if axis is None:
            yield ranges
            return
        middle = len(ranges[axis]) // 2
        for half in (ranges[axis][:middle], ranges[axis][middle:]):
            yield from self._cuts(ranges | {axis: half}, arrays)


def slicings(outputs: Sequence[Tensor]) -> dict[Tensor, Slicing]:
    """By their roots. A root is the first tensor that all of a larger one is reduced into."""
    tensors, found = in_order(outputs), dict[Tensor, Slicing]()
    largest = 0
    for place, root in enumerate(tensors):
        least = max(root.size, SLICE_ELEMENTS // 32)  # a smaller tensor can still be a sum of large factors
        if root.body is not None and largest > least:
            kept = [*outputs, *(each for each in found if each.size <= least)]
            following = _following(root, tensors[:place], tensors[place + 1 :], kept)
            if slicing := _slicing(root, following, least):
                found = {each: own for each, own in found.items() if each not in slicing.members} | {root: slicing}
        largest = max(largest, root.size if root.body is not None else 0)
    return found


def _following(root: Tensor, before: list[Tensor], after: list[Tensor], kept: list[Tensor]) -> dict[Tensor, Following]:
    """Of the root and the tensors before it, but for those that are `kept` whole."""
    following: dict[Tensor, Following] = {each: {} for each in (*after, *kept)}
    following[root] = {axis: axis for axis in root.axes}
    for reader in (*after, root, *reversed(before)):
        if reader.body is None or isinstance(reader.body, External):
            following[reader] = {}
        for read in accesses(reader.body) if reader.body is not None else ():
            places = list(zip(read.indices, read.tensor.axes, strict=False))
            here = {
                axis: own
                for axis, readers in following[reader].items()
                for index, own in places
                if index is readers and own.extent == axis.extent
            }
            if read.tensor is not root:
                earlier = following.get(read.tensor, here)
                following[read.tensor] = {axis: own for axis, own in here.items() if earlier.get(axis) is own}
    return {each: following[each] for each in (*before, root) if following[each]}


def _slicing(root: Tensor, following: dict[Tensor, Following], least: int) -> Slicing | None:
    largest = max(following, key=lambda tensor: tensor.size, default=root)
    if largest.size <= least:
        return None
    axes = sorted(following[largest], key=lambda axis: largest.axes.index(following[largest][axis]))
    members: dict[Tensor, Following] = {}
    for tensor, own in following.items():
        if set(axes) <= set(own) and (tensor.size > least or any(each in members for each in tensor.sources)):
            members[tensor] = {axis: own[axis] for axis in axes}
    return Slicing(root, members)
