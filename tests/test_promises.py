"""What has been released keeps working: the interface, and a log, a jobs file and a saved network of version 1.

After adding to the interface, run `python tests/test_promises.py`. It pins what is new, and never drops a pin.
"""

import dataclasses
import importlib.util
import inspect
import runpy
from pathlib import Path

import msgspec
import numpy as np
import pytest
import typer
from helpers import CPU, device_of
from onnx_models import Model

import autotune
from autotune import Task, ops
from autotune.cli import app
from autotune.dispatch.choice import Choice
from autotune.jobs.nightly.jobs_file import Job, JobsFile, read_jobs
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome
from autotune.logs.files import read_logs
from autotune.logs.record import Record
from autotune.measure.remote import wire
from autotune.networks.network_file import Description
from autotune.networks.torch import OPTIONS
from autotune.operators.keys import REQUIRED
from autotune.operators.task import BUILT_IN, OPERATORS
from autotune.schedule.knobs import Knobs
from autotune.schedule.registry import _built_in
from autotune.schedule.space import Space
from autotune.search.task_search import TuneResult

FOLDER = Path(__file__).parent / "promises"
PINS = FOLDER / "interface.txt"
LOG = FOLDER / "version1.jsonl"
HAS_TORCH = bool(importlib.util.find_spec("torch"))
NEEDED = "!"  # ends what a caller must give


def with_default(name, default, absent):
    return f"{name}{NEEDED}" if default is absent else f"{name}={default!r}"


def parameters(function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield str(each.replace(annotation=each.empty))
        else:
            name = each.name if each.kind is each.KEYWORD_ONLY else f"{position}:{each.name}"
            yield with_default(name, each.default, each.empty)


def python_interface():
    yield "autotune", autotune.__all__
    yield "ops", ops.__all__
    public = {name: getattr(autotune, name) for name in autotune.__all__ if name != "Task"}
    public |= {f"ops.{name}": getattr(ops, name) for name in ops.__all__}
    public |= {"Task.parse": Task.parse, "knobs.choice": Knobs.choice, "knobs.require": Knobs.require}
    if HAS_TORCH:
        public["QuantizedLinear"] = autotune.QuantizedLinear
    for name, each in public.items():
        if isinstance(each, type) and issubclass(each, Exception):
            yield f"{name} is a", [base.__name__ for base in each.__mro__[1:-2]]
        elif callable(each):
            yield f"{name}()", parameters(each)
    for kind in (TuneResult, Choice, JobOutcome, WorkloadOutcome):
        yield kind.__name__, [field.name for field in dataclasses.fields(kind)]
    yield "torch.compile options", [f"{name}={default!r}" for name, default in OPTIONS.items()]


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        flags = [(flag + "..." * (p.multiple or p.nargs == -1), p) for p in command.params for flag in p.opts]
        yield f"autotune {name}", [flag + (NEEDED if p.required else f"={p.default}") for flag, p in flags]


def formats():
    for name in sorted(BUILT_IN):
        yield f"workload {name}", [with_default(key, v.default, REQUIRED) for key, v in OPERATORS[name].keys.items()]
    yield "[[job]]", [with_default(each.name, each.default, dataclasses.MISSING) for each in dataclasses.fields(Job)]
    yield "protocol", [str(wire.PROTOCOL)]
    messages = [each for each in vars(wire).values() if getattr(each, "__struct_fields__", None)]
    for format, roots in (("log", [Record]), ("message", messages), ("saved", [Description])):
        for name, schema in msgspec.json.schema_components(roots)[1].items():
            if "properties" not in schema:  # a tuple
                continue
            fields = schema["properties"].items()
            yield f"{format} {name}", [f"{key}:{type_of(v)}{NEEDED * (key in schema['required'])}" for key, v in fields]


def type_of(schema):
    if "anyOf" in schema:
        return "|".join(sorted(map(type_of, schema["anyOf"])))
    return schema.get("type") or schema.get("$ref", "word").rpartition("/")[2]


def present():
    return {owner: list(items) for part in (python_interface, command_line, formats) for owner, items in part()}


def pinned():
    lines = (line.partition(" |") for line in PINS.read_text().splitlines())
    return {owner: items.strip().split("; ") if items else [] for owner, _, items in lines}


def broken(pins, now):
    """What is gone or changed, and what callers would now have to give."""
    gone = [(owner, item) for owner, items in pins.items() for item in items if item not in now.get(owner, ())]
    added = ((owner, item) for owner, items in pins.items() for item in now.get(owner, ()) if item not in items)
    return gone + [(owner, item) for owner, item in added if item.endswith(NEEDED)]


def test_nothing_public_is_removed_or_changed():
    pins = {owner: items for owner, items in pinned().items() if HAS_TORCH or owner != "QuantizedLinear()"}
    assert broken(pins, present()) == []


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda x, bias=None, act=None, *, out=None: 0, True),
        (lambda x, act=None, bias=None: 0, False),
        (lambda x, bias=0: 0, False),
        (lambda x, bias=None, *, out: 0, False),
        (lambda x: 0, False),
    ],
)
def test_only_an_optional_addition_keeps_a_pin(later, is_kept):
    assert (broken({"f": list(parameters(lambda x, bias=None: 0))}, {"f": list(parameters(later))}) == []) == is_kept


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_the_attributes_of_what_calls_return():
    m = Model(x=(2, 4))
    network = autotune.load_model(m.finish(m.Relu("x")), CPU)
    assert [(port.name, port.shape, port.dtype) for port in network.inputs + network.outputs] == [
        ("x", (2, 4), "float32"),
        ("relu0_0", (2, 4), "float32"),
    ]
    [task] = network.tasks
    assert (task.op, task.dtype) == ("net.elementwise", "float32")
    assert (network.tasks.counts, network.activation_bytes) == ({task: 1}, 0)
    kernel, weights = autotune.build(task, CPU), autotune.constant(np.ones(3, np.float32))
    assert (kernel.task, kernel.choice) == (task, network.choices[task])
    assert (weights.shape, weights.dtype) == ((3,), np.float32)


@pytest.mark.filterwarnings("error::autotune.AutotuneWarning")
def test_every_record_of_the_version_1_log_builds():
    for workloads in ("examples/definitions.py", "benchmarks/plain_definitions.py"):
        runpy.run_path(str(FOLDER.parents[1] / workloads))
    records = [entry.record for entry in read_logs([LOG])]
    assert len(records) == sum(line.startswith("{") for line in LOG.read_text().splitlines())
    for record in records:
        task, config = Task.parse(record.input.workload), record.config
        assert (str(task), task.digest) == (record.input.workload, record.input.definition)
        candidate = Space(task, device_of(record.input.target)).restore(config.schedule, config.knobs)
        assert candidate.knobs.items() >= config.knobs.items()
        assert candidate.plan.program().run


def test_the_version_1_network_runs_on_any_cpu():
    """It is relu(x @ w + 1) for x of 1..9 rows. Its binaries were left empty, so every machine compiles its source."""
    with pytest.warns(autotune.AutotuneWarning, match="compiled again"):
        network = autotune.load_network(FOLDER / "version1.safetensors")
    w = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)
    for rows in (1, 9):
        x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4) % 5
        assert np.array_equal(network(x=x)[0], np.maximum(x @ w + 1, 0))


def test_the_version_1_log_has_every_template():
    """For a new one, append a record that `autotune tune --schedule NAME` has logged."""
    logged = {entry.record.config.schedule for entry in read_logs([LOG])}
    assert {each.name for each in _built_in()} <= logged


def test_the_version_1_jobs_file_means_what_it_did():
    local = {"target": "opencl", "new_trials": 32, "time_budget": 1200, "vendor": False, "imports": ("workloads.py",)}
    local |= {"shapes": ("input=1x3x224x224",), "dtype": "float16", "tuner": "random", "timeout": 5}
    served = {"rpc": ("127.0.0.1:7461",), "device": "H100", "device_wait": 90, "tls_ca": "ca.pem", "insecure": True}
    assert read_jobs(FOLDER / "version1.toml") == JobsFile(
        FOLDER,
        *(FOLDER / name for name in ("hub", "trials", "results")),
        (
            Job("local", ("resnet50.onnx", "dense:m=8,n=1000,k=2048"), **local),
            Job("served", ("layers.txt",), **served),
            Job("shared", ("layers.txt",), cluster="local"),
        ),
    )


if __name__ == "__main__":
    pins = pinned()
    for owner, items in present().items():
        if owner not in pins or not broken({owner: pins[owner]}, {owner: items}):
            pins[owner] = items
    PINS.write_text("".join(f"{owner} | {'; '.join(items)}".rstrip() + "\n" for owner, items in pins.items()))
