"""A quantized product's first peer: the same layer in floats."""

from autotune.jobs.peer import Peer
from autotune.language.expr import accesses, reductions
from autotune.language.reference import Array, evaluate
from autotune.operators import quantization
from autotune.operators.task import Task, task_of
from autotune.spec.dtypes import numpy_dtype


def in_floats(task: Task, inputs: dict[str, Array], is_cpu: bool) -> tuple[Task, dict[str, Array]]:
    """What one would run without quantizing, on the decoded values."""
    halves = (each for each in (task.dtype, task.input_dtype, "float16") if each in ("float16", "bfloat16"))
    dtype = "float32" if is_cpu else next(halves)
    plain = task_of(task.op, task.values | dict.fromkeys(quantization.KEYS) | {"dtype": dtype, "weight": "constant"})
    [product] = reductions(task.definition.output.body)
    x, w = (evaluate(each.tensor, inputs) for each in accesses(product))
    x = x.reshape(len(x), -1) * inputs["x_scale"][:, None] if "x_scale" in inputs else x
    w = w.reshape(len(inputs["scales"]), -1) * inputs["scales"][:, None] if task.weight_dtype and not task.group else w
    arrays = inputs | {"x": x, "w": w}
    shapes = {each.name: plain.definition.shape_of(each) for each in plain.definition.inputs}
    return plain, {name: arrays[name].astype(numpy_dtype(dtype)).reshape(shape) for name, shape in shapes.items()}


def as_unquantized(peer: Peer, task: Task, plain: Task) -> Peer:
    """Its result is compared only if it has the task's precision."""
    is_comparable = task.dtype in (plain.dtype, "float16", "bfloat16") and not task.qdq
    return peer._replace(name=f"{peer.name}-{plain.dtype}", result=peer.result if is_comparable else None)
