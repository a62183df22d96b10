"""The ways to a task's result on the CPU: NumPy with its BLAS, and ONNX Runtime where it is installed."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autotune.jobs.peer import Peer
from autotune.language.contiguous import reach, view_of
from autotune.language.reference import Array
from autotune.language.task import Task
from autotune.measure.local import usable_cores
from autotune.runtime.base import as_bytes
from autotune.spec.dtypes import numpy_dtype

Arrays = dict[str, Array]


def _timer(run_all: Callable[[], object], calls: int) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        run_all()
        return (time.perf_counter() - start) / calls

    return seconds


def _numpy_peer(name: str, way: Callable[[Arrays], Array], inputs: Arrays, sets: int, calls: int) -> Peer:
    copies = [{key: array.copy() for key, array in inputs.items()} for _ in range(sets)]
    result = way(copies[0]).copy()
    return Peer(name, result, _timer(lambda: [way(copies[call % sets]) for call in range(calls)], calls))


def _numpy_matmul(task: Task) -> Callable[[Arrays], Array]:
    y = np.empty(task.definition.output.shape, np.float32)

    def way(given: Arrays) -> Array:
        np.matmul(given["x"], given["w"].swapaxes(-1, -2), out=y)
        if task.bias:
            np.add(y, given["bias"], out=y)
        if task.act:
            np.maximum(y, 0, out=y)
        if task.residual:
            (np.add if task.residual == "add" else np.multiply)(y, given["residual"], out=y)
        return np.maximum(y, 0, out=y) if task.post else y

    return way


def _numpy_copy(task: Task) -> Callable[[Arrays], Array]:
    shape, strides = view_of(task.values)
    y = np.empty(shape, numpy_dtype(task.dtype))
    start = (task.offset - reach(shape, strides)[0]) * y.itemsize

    def way(given: Arrays) -> Array:
        np.copyto(y, np.ndarray(shape, y.dtype, given["x"].data, start, [stride * y.itemsize for stride in strides]))
        return as_bytes(y)

    return way


class _Graph:
    """An ONNX graph of independent calls, which stands in for a CUDA graph."""

    def __init__(self, task: Task, arrays: Arrays) -> None:
        self._task, self._arrays = task, arrays
        self._nodes: list[Any] = []
        self._constants: Arrays = {}
        self.feeds: Arrays = {}

    def node(self, op: str, *inputs: str | Array, **attributes: Any) -> str:
        from onnx import helper

        output, names = f"value{len(self._nodes)}", []
        for given in inputs:
            names.append(given if isinstance(given, str) else f"constant{len(self._constants)}")
            if not isinstance(given, str):
                self._constants[names[-1]] = given
        self._nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def _activate(self, name: str | None, y: str) -> str:
        if name == "silu":
            return self.node("Mul", y, self.node("Sigmoid", y))
        if name == "relu6":
            return self.node("Clip", y, np.array(0, np.float32), np.array(6, np.float32))
        if name in ("gelu", "gelu_tanh"):
            return self.node("Gelu", y, approximate="none" if name == "gelu" else "tanh")
        return self.node({"relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish"}[name], y) if name else y

    def call(self, number: int) -> str:
        task, names = self._task, {name: f"{name}{number}" for name in self._arrays}
        for name, array in self._arrays.items():
            is_constant = name == "bias" or (name == "w" and task.weight == "constant")
            (self._constants if is_constant else self.feeds)[names[name]] = array.copy()
        operands = [names[name] for name in ("x", "w", "bias") if name in names]
        if task.op == "conv2d":
            y = self.node(
                "Conv", *operands, strides=task.stride, pads=task.pad, dilations=task.dilation, group=task.groups
            )
        elif task.op == "dense":
            y = self.node("Gemm", *operands, transB=1)
        else:
            y = self.node("MatMul", names["x"], self.node("Transpose", names["w"], perm=(0, 2, 1)))
            y = self.node("Add", y, names["bias"]) if task.bias else y
        y = self._activate(task.act, y)
        if task.residual:
            y = self.node(task.residual.capitalize(), y, names["residual"])
        return self._activate(task.post, y)

    def session(self, outputs: list[str]) -> Any:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        graph = helper.make_graph(
            self._nodes,
            "calls",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in self.feeds.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self._constants.items()],
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, not within one
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_result(task: Task, inputs: Arrays) -> Array:
    graph = _Graph(task, _channels_first(inputs))
    [y] = graph.session([graph.call(0)]).run(None, graph.feeds)
    return y.transpose(0, 2, 3, 1) if task.op == "conv2d" else y


def _channels_first(inputs: Arrays) -> Arrays:
    """The layout that ONNX Runtime is fast in."""
    return {name: np.ascontiguousarray(a.transpose(0, 3, 1, 2)) if a.ndim == 4 else a for name, a in inputs.items()}


def _onnx_peer(task: Task, inputs: Arrays, calls: int) -> Peer:
    graph = _Graph(task, _channels_first(inputs))
    rank = inputs["x"].ndim
    # Keeping one element lets every call reuse the same output memory, as ours do.
    corners = [
        graph.node("Slice", graph.call(n), np.zeros(rank, np.int64), np.ones(rank, np.int64)) for n in range(calls)
    ]
    session, feeds = graph.session(corners), graph.feeds
    return Peer("onnxruntime", onnx_result(task, inputs), _timer(lambda: session.run(None, feeds), calls))


def peers(task: Task, inputs: Arrays, sets: int, calls: int) -> Iterator[Peer]:
    if task.op == "contiguous":
        yield _numpy_peer("numpy", _numpy_copy(task), inputs, sets, calls)
    elif task.dtype == "float32":  # neither library has fast half-precision kernels for a CPU
        if task.op != "conv2d" and {task.act, task.post} <= {None, "relu"}:
            yield _numpy_peer("numpy", _numpy_matmul(task), inputs, sets, calls)
        if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
            yield _onnx_peer(task, inputs, min(sets, calls))
