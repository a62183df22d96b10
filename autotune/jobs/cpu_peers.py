"""The ways to a task's result on the CPU: NumPy with its BLAS, and ONNX Runtime where it is installed."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autotune.jobs.peer import Peer, by_input_channel, by_the_clock
from autotune.language.reference import Array
from autotune.operators.contiguous import reach, view_of
from autotune.operators.products import CONVOLUTIONS
from autotune.operators.quantization import is_quantized
from autotune.operators.task import Task
from autotune.ops.quantized import stored_codes
from autotune.runtime.base import as_bytes, usable_cores
from autotune.spec.dtypes import numpy_dtype

Arrays = dict[str, Array]

_CONTRIBUTED = "com.microsoft"


def _numpy_peer(name: str, way: Callable[[Arrays], Array], inputs: Arrays, sets: int, calls: int) -> Peer:
    copies = [{key: array.copy() for key, array in inputs.items()} for _ in range(sets)]
    result = way(copies[0]).copy()
    return Peer(name, result, by_the_clock(lambda: [way(copies[call % sets]) for call in range(calls)], calls))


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
            is_constant = name == "bias" or any(t.name == name and t.unchanging for t in task.definition.inputs)
            (self._constants if is_constant else self.feeds)[names[name]] = array.copy()
        operands = [names[name] for name in ("x", "w", "bias") if name in names]
        if task.op in CONVOLUTIONS:
            window = {"strides": task.stride, "pads": task.pad, "dilations": task.dilation, "group": task.groups}
            if task.op == "conv2d":
                y = self.node("Conv", *operands, **window)
            else:
                y = self.node("ConvTranspose", *operands, **window, output_padding=task.output_pad)
        elif is_quantized(task.values):
            y = self._matmul_nbits(names)
        elif task.op == "dense":
            y = self.node("Gemm", *operands, transB=1)
        else:
            y = self.node("MatMul", names["x"], self.node("Transpose", names["w"], perm=(0, 2, 1)))
            y = self.node("Add", y, names["bias"]) if task.bias else y
        y = self._activate(task.act, y)
        if task.residual:
            y = self.node(task.residual.capitalize(), y, names["residual"])
        return self._activate(task.post, y)

    def _matmul_nbits(self, names: dict[str, str]) -> str:
        """With whole zero points, which its fast kernels need."""
        task, arrays = self._task, self._arrays
        zeros = stored_codes(np.rint(arrays.get("zeros", 0 * arrays["scales"])), "uint4")
        codes = self._constants[names["w"]] = self._constants[names["w"]].reshape(task.n, -1, task.group // 2)
        sizes = {"K": task.k, "N": len(codes), "bits": 4, "block_size": task.group}
        y = self.node("MatMulNBits", names["x"], names["w"], names["scales"], zeros, domain=_CONTRIBUTED, **sizes)
        return self.node("Add", y, names["bias"]) if task.bias else y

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
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(_CONTRIBUTED, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_result(task: Task, inputs: Arrays) -> Array:
    graph = _Graph(task, _channels_first(task, inputs))
    [y] = graph.session([graph.call(0)]).run(None, graph.feeds)
    return y.transpose(0, 2, 3, 1) if task.op in CONVOLUTIONS else y


def _channels_first(task: Task, inputs: Arrays) -> Arrays:
    """The layout that ONNX Runtime is fast in."""
    if task.op == "conv2d_transpose":
        inputs = inputs | {"w": by_input_channel(task, inputs["w"])}
    return {name: np.ascontiguousarray(a.transpose(0, 3, 1, 2)) if a.ndim == 4 else a for name, a in inputs.items()}


def _onnx_peer(task: Task, inputs: Arrays, calls: int) -> Peer:
    graph = _Graph(task, _channels_first(task, inputs))
    rank = inputs["x"].ndim
    # Keeping one element lets every call reuse the same output memory, as ours do.
    corners = [
        graph.node("Slice", graph.call(n), np.zeros(rank, np.int64), np.ones(rank, np.int64)) for n in range(calls)
    ]
    session, feeds = graph.session(corners), graph.feeds
    result = None if "zeros" in inputs else onnx_result(task, inputs)  # which it has rounded
    return Peer("onnxruntime", result, by_the_clock(lambda: session.run(None, feeds), calls))


def _has_onnx() -> bool:
    return all(map(importlib.util.find_spec, ("onnxruntime", "onnx")))


def _suits_matmul_nbits(task: Task) -> bool:
    is_four_bits = (task.weight_dtype, task.dtype, task.input_dtype, task.qdq) == ("uint4", "float32", None, None)
    return is_four_bits and task.group in (16, 32, 64, 128, 256) and task.k % (2 * task.group) == 0


def peers(task: Task, inputs: Arrays, sets: int, calls: int) -> Iterator[Peer]:
    if task.op == "contiguous":
        yield _numpy_peer("numpy", _numpy_copy(task), inputs, sets, calls)
    elif is_quantized(task.values):
        if _suits_matmul_nbits(task) and _has_onnx():
            yield _onnx_peer(task, inputs, min(sets, calls))
    elif task.dtype == "float32":  # neither library has fast half-precision kernels for a CPU
        if task.op not in CONVOLUTIONS and {task.act, task.post} <= {None, "relu"}:
            yield _numpy_peer("numpy", _numpy_matmul(task), inputs, sets, calls)
        if _has_onnx():
            yield _onnx_peer(task, inputs, min(sets, calls))
