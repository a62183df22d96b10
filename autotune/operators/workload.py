"""`@autotune.workload`: a Python function becomes an operator."""

import functools
import hashlib
import inspect
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.language.definition import Definition, tolerance_of
from autotune.language.draws import weight_scales, whole_ranges
from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Const,
    Expr,
    External,
    Reduce,
    Tensor,
    as_expr,
    declarations,
    in_order,
)
from autotune.language.floats import asks_for_types, in_floats
from autotune.language.functions import Declarations
from autotune.language.softmaxes import softmax_in
from autotune.operators import keys
from autotune.operators.keys import REQUIRED, Key, Operator, Values
from autotune.operators.task import Task, register, task_of
from autotune.spec.dtypes import DTYPE_ALIASES, DTYPES, ELEMENT_TYPES
from autotune.spec.errors import WorkloadError, walking_a_definition
from autotune.spec.sizes import as_number, bound, highest, lowest, setting, variables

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
        varying = tuple(name for name, key in own_keys.items() if key.parse is _KEYS[int].parse)
        register(Operator(self.name, own_keys, lambda values: None, self._define_range, varying=varying))

    def __call__(self, *args: Any, **kwargs: Any) -> Task:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise WorkloadError(f"{self.name}: {error}") from None
        task = task_of(self.name, given)
        _ = task.definition  # a mistake in it shows here, at the user's call
        return task

    def _define_range(self, values: Values) -> Definition:
        if not (ranges := variables(*values.values())):
            return self._define(values)
        for end in (lowest, highest):
            sizes = {name: end(size) for name, size in ranges.items()}
            self._define({name: bound(value, sizes) for name, value in values.items()})
        try:
            return self._define(values)
        except WorkloadError as error:
            advice = "a range is used only as an extent, or as a number in an expression"
            raise WorkloadError(f"{' or '.join(ranges)} cannot be a range: {advice}. {error}") from None

    @walking_a_definition()
    def _define(self, values: Values) -> Definition:
        token = declarations.set(scope := Declarations())
        is_range = bool(variables(*values.values()))  # and so never drawn: its checks run at fixed sizes
        try:
            with setting(as_number, as_expr if is_range else None):
                returned = self._function(**{name: values[name.lower()] for name in self._signature.parameters})
        except (WorkloadError, RecursionError):
            raise
        except Exception as error:
            raise WorkloadError(f"{self.name} raised {type(error).__name__}: {error}") from error
        finally:
            declarations.reset(token)
        outputs = self._outputs(returned)
        tensors = in_order(outputs)
        if any(tensor.body is None and tensor not in scope.inputs for tensor in tensors):
            raise WorkloadError(f"{self.name} reads a tensor that another call made")
        _check_updates(scope, tensors, outputs)
        is_typed = asks_for_types([*scope.inputs, *scope.typed], tensors)
        _settle_types(scope, tensors, outputs, is_typed)
        calls = (node for tensor in tensors if tensor.body for node in tensor.body.walk() if isinstance(node, Call))
        precisions = [t.dtype for t in tensors if t in scope.typed or t in outputs]
        precisions += [node.op.removeprefix("as_") for node in calls]
        widest = "float64" if any(each.dtype == "float64" for each in outputs) else "float32"
        usual = max(map(tolerance_of, [widest, *precisions]))
        tolerance = self._tolerance or usual
        digest = _digest([*scope.inputs, *tensors, *outputs], tolerance)
        for tensor in tensors:
            if tensor.body and not is_typed:
                object.__setattr__(tensor, "body", in_floats(tensor.body))
        make = self._make_inputs
        softmax = None if is_range or make or tolerance < usual else softmax_in(outputs)
        scales = {} if is_range else weight_scales(tensors)
        return Definition(
            tuple(scope.inputs),
            outputs,
            shapes=scope.shapes,
            scales=softmax.scales(scales, tolerance) if softmax else scales,
            ranges={} if is_range else whole_ranges(scope.inputs, tensors),
            own_tolerance=tolerance,
            make_inputs=(lambda rng: make(task_of(self.name, values), rng)) if make else None,
            minds_ties=is_typed,
            judges_rows=bool(softmax and softmax.gives_rows),
            digest=digest,
            examples=scope.examples,
        )

    def _outputs(self, returned: Any) -> tuple[Tensor, ...]:
        outputs = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if not outputs or not all(isinstance(each, Tensor) and each.body for each in outputs):
            raise WorkloadError(f"{self.name} must return a tensor made by autotune.compute, or a tuple of them")
        if len(set(outputs)) < len(outputs) or any(each.is_constant for each in outputs):
            raise WorkloadError(
                f"the outputs of {self.name} must be distinct, and depend on an input that is not constant"
            )
        return outputs


def _check_updates(scope: Declarations, tensors: list[Tensor], outputs: tuple[Tensor, ...]) -> None:
    free = set(scope.inputs)
    for result, updated in ((each, each.updates) for each in tensors if each.updates):
        if updated not in free:
            cause = "two results update" if updated in scope.inputs else "another call made"
            raise WorkloadError(f"{cause} the input {updated.label}")
        if result not in outputs:
            raise WorkloadError(f"the result that updates {updated.label} must be returned")
        free.remove(updated)


def _settle_types(scope: Declarations, tensors: list[Tensor], outputs: tuple[Tensor, ...], is_typed: bool) -> None:
    """Of the computed tensors that the user gave none. In place, since later tensors already read them."""
    inputs = [each for each in scope.inputs if DTYPES[each.dtype].is_float]
    floats = {each.dtype for each in inputs if not each.by_value} or {each.dtype for each in inputs}
    shared = floats.pop() if len(floats) == 1 else "float32"
    for each in tensors:
        if each.body and each not in scope.typed and (each.dtype == "float32" or not is_typed):
            follows_inputs = each in outputs and (shared in ELEMENT_TYPES or isinstance(each.body, External))
            object.__setattr__(each, "dtype", shared if follows_inputs else "float32")


def workload(
    function: Callable[..., Any] | None = None, *, inputs: InputGenerator | None = None, tolerance: float | None = None
) -> Any:
    """Makes an operator of a function that declares inputs and returns computed tensors.

    `inputs(task, rng)` gives the arrays that candidates are checked on, in place of random normal ones.
    `tolerance` is the largest error allowed, over the reference's largest magnitude.
    """
    return Workload(function, inputs, tolerance) if function else lambda later: Workload(later, inputs, tolerance)


def _word(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_.+-]+", text):
        raise ValueError("expected letters, digits and _ . + -")
    return DTYPE_ALIASES.get(text, text) if text[-1].isdigit() else text


_KEYS = {
    bool: keys.flag(),
    int: keys.integer(least=-(1 << 62)),
    float: Key(keys.parse_finite, spell=lambda value: repr(float(value))),
    str: Key(_word),
    tuple: keys.numbers(None),
}


def _key(parameter: inspect.Parameter) -> Key:
    has_default = parameter.default is not parameter.empty
    kind = typing.get_origin(parameter.annotation) or parameter.annotation
    if kind is parameter.empty:
        kind = type(parameter.default) if has_default else int
    if kind not in _KEYS or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise WorkloadError(f"the parameter {parameter.name} must be a named int, float, bool, str or tuple of ints")
    return replace(_KEYS[kind], default=parameter.default if has_default else REQUIRED)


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
            # Only where they apply, so that the digests of other definitions stay.
            marks = ["by value"] if node.by_value else ["updates", number(node.updates)] if node.updates else []
            return node.name, node.shape, node.dtype, node.table, node.unchanging, *map(number, parts), *marks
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
