"""One workload's files, and what those of a whole network share with them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from autotune.dispatch.choice import Choice
from autotune.jobs.export import cuda
from autotune.jobs.export.formulas import in_python, variable
from autotune.operators.task import Task, spell_point
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError
from autotune.spec.program import ALIGNMENT, Launch, Program
from autotune.spec.sizes import Sizes, factor_of, highest, lowest
from autotune.spec.version import VERSION

FORMAT_VERSION = 1
RANGE_VERSION = 2  # with scalars or formulas, which a reader of version 1 would launch wrongly
ARGUMENTS_VERSION = 3  # with buffers that are scalars or are updated, likewise
LONGEST_NAME = 64
_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"


def name_of(task: Task) -> str:
    """A C identifier that depends on the workload alone. The digest tells apart those whose words are the same."""
    words = "_".join(re.findall("[a-z0-9]+", re.sub("=true|dtype=|=", "", str(task))))
    words = words if words[:1].isalpha() else f"kernel_{words}"
    return f"{words[: LONGEST_NAME - 9].rstrip('_')}_{hashlib.sha256(str(task).encode()).hexdigest()[:8]}"


def check_name(name: str) -> None:
    if not re.fullmatch(_IDENTIFIER, name) or len(name) > LONGEST_NAME:
        raise AutotuneError(f"{name!r} cannot name C code: use up to {LONGEST_NAME} letters, digits and underscores")


def bundle(name: str, choice: Choice, program: Program, device: DeviceInfo) -> dict[str, str]:
    """The text of each file, by its name."""
    program, task = with_own_names(fenced(program), name), choice.task
    for size in task.ranges:
        check_name(variable(size))
    configs = [f"Up to {spell_point(at)}, {_spelled(schedule, knobs)}" for at, schedule, knobs in choice.cover]
    about = [
        str(choice.task),
        f"For {device.name}. Exported by autotune {VERSION}; the config's origin is '{choice.origin}'.",
        *(configs or [_spelled(choice.schedule, choice.knobs)]),
    ]
    tensors = {
        tensor.name: {"dtype": tensor.dtype, "shape": task.definition.shape_of(tensor)}
        for tensor in task.definition.inputs + task.definition.outputs
    }
    has_scalars = bool(task.ranges) or any(launch.scalars for launch in program.launches)
    own = {"workload": str(task), "config": config_of(choice)}
    version = RANGE_VERSION if has_scalars else FORMAT_VERSION
    version = ARGUMENTS_VERSION if program.with_role("scalar", "updated") else version
    code = code_files(name, about, program, cuda.workload_interface(program, task, tensors), device)
    return code | {f"{name}.json": description(name, version, own, program, tensors, task.ranges, device)}


def code_files(
    name: str, about: Sequence[str], program: Program, interface: cuda.Interface, device: DeviceInfo
) -> dict[str, str]:
    heading = cuda.comments(about)
    if device.kind != "cuda":
        return {_file_of(name, launch, device): f"{heading}\n{launch.source}" for launch in program.launches}
    return {
        f"{name}.h": f"{heading}//\n{cuda.header(name, interface, device)}",
        f"{name}.cu": f"{heading}\n{cuda.source(name, program, interface)}",
    }


def description(
    name: str,
    version: int,
    own: Mapping[str, Any],
    program: Program,
    details: Mapping[str, Mapping[str, Any]],
    ranges: Sizes,
    device: DeviceInfo,
) -> str:
    """`own` says what was exported, and `details` has further keys for some buffers."""
    has_scalars = version >= RANGE_VERSION
    described: dict[str, Any] = {
        "version": version,
        "autotune_version": VERSION,
        **own,
        "target": {"kind": device.kind, "device": device.name, "compute_units": device.compute_units},
        "compile_options": cuda.compile_options(device) if device.kind == "cuda" else ["-cl-std=CL1.2"],
        "alignment": ALIGNMENT,
        "buffers": [
            {"name": each.name, "nbytes": each.nbytes, "role": each.role, **details.get(each.name, {})}
            for each in program.buffers
            if not each.updates
        ],
        "prepare": [_described(launch, _file_of(name, launch, device), has_scalars) for launch in program.prepare],
        "run": [_described(launch, _file_of(name, launch, device), has_scalars) for launch in program.run],
    }
    if has_scalars:
        described["sizes"] = {
            variable(key): {"low": lowest(size), "high": highest(size), "unit": factor_of(size)}
            for key, size in ranges.items()
        }
    return _json(described)


def config_of(choice: Choice) -> dict[str, Any]:
    cover = [dict(zip(("up_to", "schedule", "knobs"), part, strict=True)) for part in choice.cover]
    config: dict[str, Any] = {"schedule": choice.schedule, "knobs": choice.knobs, "origin": choice.origin}
    return config | {"cover": cover} if cover else config


def _file_of(name: str, launch: Launch, device: DeviceInfo) -> str:
    return f"{name}.cu" if device.kind == "cuda" else f"{launch.name}.cl"


def _spelled(schedule: str, knobs: Mapping[str, object]) -> str:
    return f"{schedule}: {', '.join(f'{knob}={value}' for knob, value in knobs.items())}"


def fenced(program: Program) -> Program:
    """A caller may start `run` straight after `prepare`. An empty kernel then holds back one that preloads weights."""
    weights = {each.name for each in program.with_role("constant", "packed")}
    preloaded = [name for launch in program.run for at in launch.preloaded if (name := launch.buffers[at]) in weights]
    if not preloaded:
        return program
    fence = Launch("fence", 'extern "C" __global__ void fence(const void*) {}\n', (preloaded[0],), (1,), (1,))
    return replace(program, prepare=(*program.prepare, fence))


def with_own_names(program: Program, prefix: str) -> Program:
    """Kernels are named for their kind, so those of two workloads would clash in one executable."""
    numbers: dict[str, int] = {}  # by source
    names = {each.name: each.name.replace(".", "_") for each in program.buffers}  # a cover numbers what it packs

    def renamed(launch: Launch) -> Launch:
        check_name(launch.name)
        name = f"{prefix}_kernel{numbers.setdefault(launch.source, len(numbers))}_{launch.name}"
        source = re.sub(rf"\b{launch.name}(?=\s*\()", name, launch.source.replace("#line 1\n", "", 1))
        if name not in source:
            raise AutotuneError(f"cannot export the kernel {launch.name}: its source has no function of that name")
        return replace(launch.renamed(names), name=name, source=source)

    buffers = tuple(replace(each, name=names[each.name]) for each in program.buffers)
    return Program(buffers, tuple(map(renamed, program.prepare)), tuple(map(renamed, program.run)))


def _described(launch: Launch, file: str, has_scalars: bool) -> dict[str, Any]:
    fields = asdict(launch)
    del fields["source"], fields["value_types"], fields["preloaded"]
    if not has_scalars:
        del fields["scalars"]
    return {"file": file, "kernel": fields.pop("name"), **fields}


def _json(value: object) -> str:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(value, indent=2, default=in_python)
    return re.sub(r"\[\n[-\d,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"
