"""Reads the workloads out of AutoTVM's logs, versions 0.1 and 0.2. Its configs mean nothing here."""

import itertools
import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.logs.lines import joined
from autotune.operators.task import Task, task_of
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError
from autotune.spec.text import numbered_lines

_RECORD = re.compile(r'"(?:input|i)"\s*:\s*\[\s*["\[]', re.IGNORECASE)  # our own input is an object
_LINES_LOOKED_AT = 5  # the first may be cut
_CONVOLUTION = re.compile(r"(?:(depthwise|group)_)?conv2d(?:_(nchw|nhwc).*)?")
_Keys = dict[str, Any]


class _PassedOver(Exception):
    """The message says why."""


@dataclass
class TvmLog:
    path: Path
    tasks: dict[Task, None] = field(default_factory=dict)  # distinct, in order
    used: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)  # records, by reason
    first_lines: dict[str, int] = field(default_factory=dict)  # likewise

    def summary(self) -> str:
        total = self.used + self.passed_over.total()
        lines = [f"{self.path}: {len(self.tasks)} workloads from {self.used} of {total} AutoTVM records"]
        for reason, count in self.passed_over.most_common():
            lines.append(f"{self.path}:{self.first_lines[reason]}: passed over {count}: {reason}")
        return "\n".join(lines)


def is_tvm_record(line: str) -> bool:
    return line.startswith("{") and bool(_RECORD.search(line))


def is_tvm_log(path: Path) -> bool:
    return any(is_tvm_record(line) for _, line in itertools.islice(joined(numbered_lines(path)), _LINES_LOOKED_AT))


def retuning_advice(path: Path) -> str:
    return (
        f"{path} holds AutoTVM records, whose configs do not carry over: they name the knobs of TVM's templates. "
        f"To tune the same workloads into autotune.log: autotune tune {shlex.quote(str(path))}"
    )


def read_tvm_log(path: Path) -> TvmLog:
    """A trial that failed in TVM still names a workload."""
    log = TvmLog(path)
    for number, line in joined(numbered_lines(path)):
        try:
            log.tasks[_task_of_line(line)] = None
            log.used += 1
        except _PassedOver as reason:
            log.passed_over[str(reason)] += 1
            log.first_lines.setdefault(str(reason), number)
    return log


def _task_of_line(line: str) -> Task:
    try:
        record = json.loads(line.lower().rstrip(","))
    except (ValueError, RecursionError):
        raise _PassedOver("not a whole JSON record") from None
    if not is_tvm_record(line):
        raise _PassedOver("not an AutoTVM record")
    try:
        if str(record.get("version", record.get("v"))) not in ("0.1", "0.2"):
            raise _PassedOver("not of version 0.1 or 0.2, such as the auto-scheduler's records")
        _, name, arguments, *_ = record.get("input") or record["i"]
        return _task(name.strip(), arguments)
    except WorkloadError as error:
        raise _PassedOver(str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise _PassedOver("its arguments are not those of its task") from None


def _task(full_name: str, arguments: list[Any]) -> Task:
    name = re.sub("^topi_(nn|x86)_", "", full_name.partition(".")[0])
    convolution = _CONVOLUTION.fullmatch(name)
    if not convolution and not name.startswith(("dense", "batch_matmul")):
        raise _PassedOver(f"there is no operator for {name[:60]!r}")
    if "without_weight_transform" in name:
        raise _PassedOver("its weights are already transformed for Winograd")
    x, w, *rest = arguments
    dtype = _dtype([x[2], w[2], *(each for each in rest if isinstance(each, str) and re.match("b?float|u?int", each))])
    if convolution:
        layout = convolution[2] or rest[-2]  # version 0.1 names it before the type
        op, keys = "conv2d", _conv2d(convolution[1], layout, _shape(x, 4), _shape(w, 4), rest)
    elif name.startswith("dense"):
        op, keys = "dense", _product(_shape(x, 2), _shape(w, 2)) | {"bias": bool(rest and isinstance(rest[0], list))}
    else:
        op, keys = "batch_matmul", _batch_matmul(_shape(x, 3), _shape(w, 3), rest)
    return Task.parse(str(task_of(op, keys | {"dtype": dtype})))  # which checks its size


def _dtype(names: list[str]) -> str:
    if names[0] not in FLOATS:
        raise _PassedOver(f"{names[0][:20]!r} is not one of {', '.join(FLOATS)}")
    if len(set(names)) > 1:
        raise _PassedOver("its operands and result differ in type")
    return names[0]


def _shape(tensor: list[Any], rank: int) -> list[int]:
    shape = tensor[1]
    if not all(type(length) is int for length in shape):
        raise _PassedOver("a shape is not fixed")
    if len(shape) != rank:
        raise _PassedOver("an operand is in a packed layout")
    return shape


def _product(x: list[int], w: list[int]) -> _Keys:
    if x[-1] != w[-1]:
        raise _PassedOver("the operands differ in depth")
    return {"m": x[-2], "n": w[-2], "k": x[-1]}


def _batch_matmul(x: list[int], w: list[int], rest: list[Any]) -> _Keys:
    if x[0] != w[0]:
        raise _PassedOver("the operands differ in batch size")
    transpose_x, transpose_w = rest[2:4] or (False, True)
    return {"b": x[0]} | _product(x[:0:-1] if transpose_x else x, w if transpose_w else w[:0:-1])


def _conv2d(grouping: str | None, layout: str, x: list[int], w: list[int], rest: list[Any]) -> _Keys:
    if layout == "nchw":
        (n, ci, height, width), (filters, depth, *kernel) = x, w
    elif layout == "nhwc":
        (n, height, width, ci), (*kernel, depth, filters) = x, w
        if grouping == "depthwise":
            filters, depth = depth, filters
    else:
        raise _PassedOver(f"the layout {layout[:20].upper()!r} is neither NCHW nor NHWC")
    if grouping == "depthwise":  # the weights are channels by multiplier
        co, groups, channels = filters * depth, ci, filters
    else:
        groups = rest[3] if grouping else 1
        co, channels = filters, depth * groups
    if channels != ci:
        raise _PassedOver("the weights do not have the input's channels")
    stride, padding, dilation = rest[:3]
    dilation = _pair(1 if isinstance(dilation, str) else dilation)  # the oldest files have none
    sizes = {"n": n, "h": height, "w": width, "ci": ci, "co": co, "kernel": kernel, "groups": groups}
    return sizes | {"stride": _pair(stride), "pad": _pad(padding, kernel, dilation), "dilation": dilation}


def _pair(value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value, value]


def _pad(padding: Any, kernel: list[int], dilation: list[int]) -> list[int]:
    if padding == "same":  # unlike ours, it ignores the stride, and an odd extra goes to the top and left
        rows, columns = ((size - 1) * step for size, step in zip(kernel, dilation, strict=True))
        return [rows - rows // 2, columns - columns // 2, rows // 2, columns // 2]
    return _pair(0 if padding == "valid" else padding)
