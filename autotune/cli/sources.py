"""From the command line's SOURCE arguments to tasks."""

import importlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune.dispatch.scope import TaskCounts
from autotune.logs.tvm import is_tvm_log, read_tvm_log
from autotune.operators.keys import numbers, ranges
from autotune.operators.task import OPERATORS, Task
from autotune.spec.errors import WorkloadError, attempt
from autotune.spec.sizes import varies
from autotune.spec.text import numbered_lines

_NOT_SOURCES = {
    ".py": "give it with --import, and name its workloads",
    **dict.fromkeys(
        (".pt", ".pth", ".pt2", ".safetensors", ".pb", ".h5", ".keras", ".tflite"),
        "a model must be an .onnx file. For PyTorch, torch.compile and autotune.collect() work too",
    ),
}


def read_tasks(
    sources: Iterable[str],
    imports: Iterable[str] | None = None,
    shapes: Sequence[str] | None = (),
    dtype: str | None = None,
) -> TaskCounts:
    """How often each is named, in order. `imports` are files or modules that define workloads and templates.

    `shapes`, each as in `input=1..32x3x224x224`, and `dtype` are for the models among the sources.
    """
    for module in imports or ():
        _import(module)
    sources = list(sources)
    if (shapes or dtype) and not any(map(is_model, sources)):
        raise WorkloadError("--shape and --dtype are for an ONNX model, and no source is one")
    counts = TaskCounts()
    for source in sources:
        found = _tasks_in_model(source, shapes, dtype) if is_model(source) else TaskCounts(_tasks_of(source))
        counts.update(found)
        counts.add_network(found.finals, found.rivals)
    return counts


def is_model(source: str) -> bool:
    return source.lower().endswith(".onnx")


def parse_shapes(settings: Sequence[str] | None) -> dict[str, tuple[int | str, ...]]:
    """A model with one input needs no name."""
    shapes: dict[str, tuple[int | str, ...]] = {}
    for setting in settings or ():
        name, _, lengths = setting.rpartition("=")
        if "+" in lengths or re.search("[x,]0($|[x,])", lengths):  # a sum of named axes, or an empty cache
            parts = re.split("," if "," in lengths else "x", lengths.strip("()[] "))
            shapes[name.strip()] = tuple(int(part) if part.strip().isdecimal() else part for part in parts)
            continue
        text = "".join(lengths.lower().split()).strip("()[]").replace(",", "x")
        try:
            shape = ranges(name, numbers(1), text) if ".." in text else numbers(1).parse(text)
        except ValueError as error:
            raise WorkloadError(
                f"--shape takes NAME=1x3x224x224 or 1..32x3x224x224, not {setting!r}: {error}"
            ) from None
        shapes[name.strip()] = tuple(str(length) if varies(length) else length for length in shape)
    return shapes


def _tasks_in_model(path: str, shapes: Sequence[str] | None, dtype: str | None) -> TaskCounts:
    from autotune.networks.tasks import model_tasks

    counts, passed_over = model_tasks(path, parse_shapes(shapes), dtype)
    for what, (first, *others) in passed_over.items():
        print(f"{path}: passed over {what}: node {first}" + f" and {len(others)} more" * bool(others), file=sys.stderr)
    if not counts:
        raise WorkloadError(f"{path} holds no workload")
    return counts


def _import(module: str) -> None:
    is_file = module.endswith(".py") or os.path.isfile(module)
    sys.path.append(str(Path(module).resolve().parent) if is_file else os.getcwd())  # so that it finds its neighbours
    try:
        if is_file:
            runpy.run_path(module, run_name=Path(module).stem)
        else:
            importlib.import_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module]
        place = f"{module}:{lines[-1]}" if lines else module
        raise WorkloadError(f"cannot import {place}: {type(error).__name__}: {error}") from None


def _tasks_of(source: str) -> list[Task]:
    if not os.path.exists(source) and (":" in source or "=" in source or source.lower() in OPERATORS):
        return [Task.parse(source)]
    path = Path(source)
    if os.path.isdir(path) and (models := sorted([*path.glob("*.onnx"), *path.glob("*/*.onnx")])):
        raise WorkloadError(f"{source} is a directory: name a model in it, such as {models[0]}")
    if advice := _NOT_SOURCES.get(path.suffix.lower()):
        raise WorkloadError(f"{source} is no SOURCE: {advice}")
    with attempt(f"read the workload file {source}", WorkloadError):
        tasks = _tasks_in_tvm_log(path) if path.is_file() and is_tvm_log(path) else list(_tasks_in(path))
    if not tasks:
        raise WorkloadError(f"{source} holds no workload")
    return tasks


def _tasks_in_tvm_log(path: Path) -> list[Task]:
    log = read_tvm_log(path)
    print(log.summary(), file=sys.stderr)
    return list(log.tasks)


def _tasks_in(path: Path) -> Iterator[Task]:
    for number, line in numbered_lines(path):
        if line.startswith(("{", "[")):
            raise WorkloadError(f"{path}:{number}: this is JSON, not a workload; a log to go on from is given as --log")
        try:
            # Spreadsheets quote a cell that holds commas.
            if workload := line.partition("#")[0].strip("\"', \t\x1a"):
                yield Task.parse(workload)
        except WorkloadError as error:
            raise WorkloadError(f"{path}:{number}: {error}") from None
