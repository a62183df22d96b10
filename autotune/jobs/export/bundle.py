"""One workload's files."""

import hashlib
import json
import re
from dataclasses import asdict, replace
from typing import Any

from autotune.codegen.plan import Plan
from autotune.jobs.export import cuda
from autotune.language.task import Task
from autotune.ops.dispatch import Choice
from autotune.spec.errors import AutotuneError
from autotune.spec.program import ALIGNMENT, Launch, Program
from autotune.spec.version import VERSION

FORMAT_VERSION = 1
_LONGEST_NAME = 64
_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"


def name_of(task: Task) -> str:
    """A C identifier that depends on the workload alone. The digest tells apart those whose words are the same."""
    words = "_".join(re.findall("[a-z0-9]+", re.sub("=true|dtype=|=", "", str(task))))
    words = words if words[:1].isalpha() else f"kernel_{words}"
    return f"{words[: _LONGEST_NAME - 9].rstrip('_')}_{hashlib.sha256(str(task).encode()).hexdigest()[:8]}"


def check_name(name: str) -> None:
    if not re.fullmatch(_IDENTIFIER, name) or len(name) > _LONGEST_NAME:
        raise AutotuneError(f"{name!r} cannot name C code: use up to {_LONGEST_NAME} letters, digits and underscores")


def bundle(name: str, choice: Choice, plan: Plan) -> dict[str, str]:
    """The text of each file, by its name."""
    program, device = _with_own_names(plan.program(), name), plan.device
    knobs = ", ".join(f"{knob}={value}" for knob, value in choice.knobs.items())
    about = [
        str(choice.task),
        f"For {device.name}. Exported by autotune {VERSION}; the config's origin is '{choice.origin}'.",
        f"{choice.schedule}: {knobs}",
    ]
    # A line end, a backslash or a trigraph in a name would turn the rest of it into code.
    heading = "".join("// " + re.sub(r"[^ -~]|[\\?]", "_", line) + "\n" for line in about)
    tensors = {
        tensor.name: {"dtype": tensor.dtype, "shape": plan.definition.shape_of(tensor)}
        for tensor in plan.definition.inputs + plan.definition.outputs
    }
    if device.kind == "cuda":
        file_of = dict.fromkeys(program.launches, f"{name}.cu")
        files = {
            f"{name}.h": f"{heading}//\n{cuda.header(name, program, tensors, device)}",
            f"{name}.cu": f"{heading}\n{cuda.source(name, program)}",
        }
    else:
        file_of = {launch: f"{launch.name}.cl" for launch in program.launches}
        files = {file: f"{heading}\n{launch.source}" for launch, file in file_of.items()}
    description = {
        "version": FORMAT_VERSION,
        "autotune_version": VERSION,
        "workload": str(choice.task),
        "target": {"kind": device.kind, "device": device.name, "compute_units": device.compute_units},
        "config": {"schedule": choice.schedule, "knobs": choice.knobs, "origin": choice.origin},
        "compile_options": cuda.compile_options(device) if device.kind == "cuda" else ["-cl-std=CL1.2"],
        "alignment": ALIGNMENT,
        "buffers": [asdict(buffer) | tensors.get(buffer.name, {}) for buffer in program.buffers],
        "prepare": [_described(launch, file_of[launch]) for launch in program.prepare],
        "run": [_described(launch, file_of[launch]) for launch in program.run],
    }
    return files | {f"{name}.json": _json(description)}


def _with_own_names(program: Program, prefix: str) -> Program:
    """Kernels are named for their kind, so those of two workloads would clash in one executable."""
    taken: set[str] = set()

    def renamed(launch: Launch) -> Launch:
        check_name(launch.name)
        name = f"{prefix}_kernel{len(taken)}_{launch.name}"
        taken.add(name)
        source = re.sub(rf"\b{launch.name}(?=\s*\()", name, launch.source.replace("#line 1\n", "", 1))
        if name not in source:
            raise AutotuneError(f"cannot export the kernel {launch.name}: its source has no function of that name")
        return replace(launch, name=name, source=source)

    return replace(program, prepare=tuple(map(renamed, program.prepare)), run=tuple(map(renamed, program.run)))


def _described(launch: Launch, file: str) -> dict[str, Any]:
    fields = asdict(launch)
    del fields["source"]
    return {"file": file, "kernel": fields.pop("name"), **fields}


def _json(value: object) -> str:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(value, indent=2)
    return re.sub(r"\[\n[-\d,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"
