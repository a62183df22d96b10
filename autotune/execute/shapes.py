"""Finds a call's sizes in the shapes of its arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.execute.arguments import Port
from autotune.spec.errors import WorkloadError
from autotune.spec.sizes import Sizes, bound, evaluator, factor_of, lowest, values_of, variables


class Shapes:
    """Of ports whose extents may be sizes."""

    def __init__(self, callee: object, ranges: Sizes, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._callee, self._ports = callee, [*inputs, *outputs]
        self._ranges = {name: (size, values_of(size)) for name, size in ranges.items()}
        self._shapes_at = [evaluator(port.shape) for port in self._ports]
        self._places: dict[str, tuple[int, int, int, int]] = {}  # an input, its axis, and that extent's start and step
        self._repeats: list[tuple[str, int, int]] = []  # a variable, and a further input and axis of just that length
        for number, port in enumerate(inputs):
            for axis, extent in enumerate(port.shape):
                for name, size in variables(extent).items():
                    low, unit = lowest(size), factor_of(size)
                    start = bound(extent, {name: low})
                    step = bound(extent, {name: low + unit}) - start
                    if not variables(start, step) and step and extent == start + (size - low) // unit * step:
                        first, first_axis, *_ = self._places.setdefault(name, (number, axis, start, step))
                        if (first, first_axis) != (number, axis) and extent == size == inputs[first].shape[first_axis]:
                            self._repeats.append((name, number, axis))
        self._outputs_at = self._shapes_at[len(inputs) :]
        self._rules = tuple(
            (name, inputs[number].name, len(inputs[number].shape), axis, start, step, lowest(size), factor_of(size))
            for name, (number, axis, start, step) in self._places.items()
            for size in [ranges[name]]
        )
        self.unseen = [name for name in ranges if name not in self._places]  # the caller must name these

    def sizes(self, shapes: Sequence[Sequence[int]], named: Mapping[str, int]) -> Sizes:
        sizes = {}
        for name, (size, values) in self._ranges.items():
            if name in self._places:
                number, axis, start, step = self._places[name]
                port, shape = self._ports[number], shapes[number]
                if len(shape) != len(port.shape):
                    raise WorkloadError(f"{port.name} has shape {tuple(shape)}, but {spelled(port.shape)} is needed")
                sizes[name] = values.start + (shape[axis] - start) // step * values.step
                if sizes[name] not in values or (shape[axis] - start) % step:
                    limits = (
                        f"axis {axis} of {port.name} has length {shape[axis]}, outside the range {port.shape[axis]}"
                    )
                    raise WorkloadError(f"{limits} of {self._callee}")
            elif not isinstance(named.get(name), int):
                raise WorkloadError(f"no input's shape tells {name} of {self._callee}: pass {name}= as a whole number")
            elif named[name] not in values:
                raise WorkloadError(f"{name}={named[name]} is outside the range {size} of {self._callee}")
            else:
                sizes[name] = named[name]
        for name, number, axis in self._repeats:
            if len(shape := shapes[number]) == len(self._ports[number].shape) and shape[axis] != sizes[name]:
                first, first_axis, *_ = self._places[name]
                raise WorkloadError(
                    f"axis {axis} of {self._ports[number].name} has length {shape[axis]}, but axis {first_axis} of "
                    f"{self._ports[first].name} has length {sizes[name]}, and both are {name} of {self._callee}"
                )
        return sizes

    def unchecked_outputs(self, shapes: Mapping[str, Any], named: Mapping[str, Any]) -> list[tuple[int, ...]] | None:
        """From the inputs' shapes by name, or None if they do not tell. PyTorch traces this, on symbolic lengths."""
        sizes = {name: named[name] for name in self.unseen if name in named}
        for name, port, rank, axis, start, step, low, unit in self._rules:
            if len(shapes.get(port, ())) == rank:
                sizes[name] = low + (shapes[port][axis] - start) // step * unit
        return [at(sizes) for at in self._outputs_at] if len(sizes) == len(self._rules) + len(self.unseen) else None

    def ports(self, sizes: Sizes) -> list[Port]:
        """The inputs, then the outputs."""
        return [Port(port.name, at(sizes), port.dtype) for port, at in zip(self._ports, self._shapes_at, strict=True)]


def spelled(shape: Sequence[int]) -> str:
    return f"({', '.join(map(str, shape))})"
