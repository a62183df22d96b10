"""`@autotune.workload`: a Python function becomes an operator."""

import functools
import hashlib
import inspect
import math
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.language import keys
from autotune.language.definition import Definition, tolerance_of, weight_scale
from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Const,
    Expr,
    External,
    Reduce,
    Tensor,
    in_order,
    operands,
    reductions,
)
from autotune.language.functions import Declarations, declarations
from autotune.language.keys import REQUIRED, Key, Operator, Values
from autotune.language.task import Task, register, task_of
from autotune.spec.errors import WorkloadError

InputGenerator = Callable[[Task, np.random.Generator], Sequence[Any]]


class Workload:
    """Calling it with the function's arguments gives a task."""

    def __init__(self, function: Callable[..., Any], inputs: InputGenerator | None, tolerance: float | None) -> None:
        if tolerance is not None and not 0 < tolerance < 1:
            raise WorkloadError(f"a tolerance lies between 0 and 1, and {tolerance!r} does not")
        functools.update_wrapper(self, function)
        self.name = function.__name__.lower()
        self._function, self._make_inputs, self._tolerance = function, inputs, tolerance
        self._signature = inspect.signature(function, eval_str=True)
        parameters = self._signature.parameters
        own_keys = {name.lower(): _key(parameter) for name, parameter in parameters.items()}
        if not self.name.isidentifier() or len(own_keys) < len(parameters):
            raise WorkloadError("a workload needs a function with a name, whose parameters differ in more than case")
        register(Operator(self.name, own_keys, lambda values: None, self._define))

    def __call__(self, *args: Any, **kwargs: Any) -> Task:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise WorkloadError(f"{self.name}: {error}") from None
        task = task_of(self.name, given)
        _ = task.definition  # a mistake in it shows here, at the user's call
        return task

    def _define(self, values: Values) -> Definition:
        token = declarations.set(scope := Declarations())
        try:
            returned = self._function(**{name: values[name.lower()] for name in self._signature.parameters})
        except WorkloadError:
            raise
        except Exception as error:
            raise WorkloadError(f"{self.name} raised {type(error).__name__}: {error}") from error
        finally:
            declarations.reset(token)
        outputs = self._outputs(returned, scope)
        tensors = in_order(outputs)
        if any(tensor.body is None and tensor not in scope.inputs for tensor in tensors):
            raise WorkloadError(f"{self.name} reads a tensor that another call made")
        calls = (node for tensor in tensors if tensor.body for node in tensor.body.walk() if isinstance(node, Call))
        precisions = [t.dtype for t in tensors if t.body] + [node.op.removeprefix("as_") for node in calls]
        tolerance = self._tolerance or max(map(tolerance_of, precisions))
        make = self._make_inputs
        return Definition(
            tuple(scope.inputs),
            outputs,
            shapes=scope.shapes,
            scales=_weight_scales(tensors),
            own_tolerance=tolerance,
            make_inputs=(lambda rng: make(task_of(self.name, values), rng)) if make else None,
            digest=_digest([*scope.inputs, *tensors, *outputs], tolerance),
        )

    def _outputs(self, returned: Any, scope: Declarations) -> tuple[Tensor, ...]:
        outputs = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if not outputs or not all(isinstance(each, Tensor) and each.body for each in outputs):
            raise WorkloadError(f"{self.name} must return a tensor made by autotune.compute, or a tuple of them")
        if len(set(outputs)) < len(outputs) or any(each.is_constant for each in outputs):
            raise WorkloadError(
                f"the outputs of {self.name} must be distinct, and depend on an input that is not constant"
            )
        types = {each.dtype for each in scope.inputs}
        dtype = types.pop() if len(types) == 1 else "float32"
        for each in outputs:  # in place, since later tensors may already read it
            object.__setattr__(each, "dtype", each.dtype if each in scope.typed else dtype)
        return outputs


def workload(
    function: Callable[..., Any] | None = None, *, inputs: InputGenerator | None = None, tolerance: float | None = None
) -> Any:
    """Makes an operator of a function that declares inputs and returns computed tensors.

    `inputs(task, rng)` gives the arrays that candidates are checked on, in place of random normal ones.
    `tolerance` is the largest error allowed, over the reference's largest magnitude.
    """
    return Workload(function, inputs, tolerance) if function else lambda later: Workload(later, inputs, tolerance)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("expected a finite number")
    return value


def _word(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_.+-]+", text):
        raise ValueError("expected letters, digits and _ . + -")
    return keys.DTYPE_ALIASES.get(text, text) if text[-1].isdigit() else text


_KEYS = {
    bool: keys.flag(),
    int: keys.integer(least=-(1 << 62)),
    float: Key(_finite, spell=lambda value: repr(float(value))),
    str: Key(_word),
    tuple: Key(lambda text: keys.integers(text, None), spell=keys.joined),
}


def _key(parameter: inspect.Parameter) -> Key:
    has_default = parameter.default is not parameter.empty
    kind = typing.get_origin(parameter.annotation) or parameter.annotation
    if kind is parameter.empty:
        kind = type(parameter.default) if has_default else int
    if kind not in _KEYS or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise WorkloadError(f"the parameter {parameter.name} must be a named int, float, bool, str or tuple of ints")
    return replace(_KEYS[kind], default=parameter.default if has_default else REQUIRED)


def _weight_scales(tensors: list[Tensor]) -> dict[str, float]:
    """An input that is the last factor of a sum of products is taken for a weight."""
    scales: dict[str, float] = {}
    for node in (node for tensor in tensors for node in reductions(tensor.body) if node.op == "add"):
        read = [factor.tensor for factor in operands(node.body, "mul") if isinstance(factor, Access)]
        if len(read) > 1 and read[-1] not in read[:-1] and not any(each.table for each in read):
            scales[read[-1].name] = weight_scale(node.length)
    return scales


def _digest(tensors: list[Tensor], tolerance: float) -> str:
    """Of the structure, so that comments and the names of variables do not count."""
    numbers: dict[object, int] = {}
    lines: list[object] = [tolerance]

    def number(node: Expr | Tensor) -> int:
        if node not in numbers:
            lines.append(describe(node))
            numbers[node] = len(numbers)
        return numbers[node]

    def describe(node: Expr | Tensor) -> tuple[object, ...]:
        if isinstance(node, Tensor):
            parts = (*node.axes, node.body) if node.body else ()
            return node.name, node.shape, node.dtype, node.table, node.unchanging, *map(number, parts)
        match node:
            case Const(own) | Axis(own):
                return type(node).__name__, own
            case Call(op, args):
                return op, *map(number, args)
            case Access(tensor, indices):
                return "read", number(tensor), *map(number, indices)
            case Reduce(body, axes, op):
                return "reduce", op, *map(number, (*axes, body))
        assert isinstance(node, External)
        return _source_of(node.function), *map(number, node.arguments)

    lines.append([number(tensor) for tensor in tensors])
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return "".join(inspect.getsource(function).split())
    except (OSError, TypeError):
        code = getattr(function, "__code__", None)
        return f"{code.co_code!r}{code.co_names}" if code else getattr(function, "__name__", type(function).__name__)
