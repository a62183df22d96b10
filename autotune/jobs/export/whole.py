"""A whole network's files. Its weights are written as the model has them, since packing them takes the device."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.execute.arguments import Port
from autotune.jobs.export import cuda
from autotune.jobs.export.bundle import LONGEST_NAME, code_files, config_of, description, fenced, with_own_names
from autotune.jobs.files import Contents
from autotune.networks.network import LinkedModel
from autotune.runtime.base import as_bytes
from autotune.spec.device import DeviceInfo
from autotune.spec.program import Buffer, Program
from autotune.spec.sizes import Sizes, between, bound, factor_of, highest, lowest, variables
from autotune.spec.version import VERSION

WHOLE_VERSION = 4  # with tensor maps that start within their buffers, which an older reader would launch wrongly
_HEADING_BYTES = cuda.PART_ALIGNMENT


def name_of_model(path: str) -> str:
    words = _words(Path(path).stem)
    return (words if words[:1].isalpha() else f"model_{words}")[:LONGEST_NAME].rstrip("_")


def whole_bundle(name: str, title: str, model: LinkedModel, device: DeviceInfo) -> dict[str, Contents]:
    """Each file by its name. The weights are made one at a time, as they are written."""
    renamed = _in_identifiers(variables(*(length for port in model.inputs for length in port.shape)))
    ranges = variables(*renamed.values())
    program = with_own_names(fenced(model.program.at(renamed)), name)
    ports = [_port_at(port, renamed) for port in (*model.inputs, *model.outputs) if 0 not in port.shape]
    tensors: dict[str, dict[str, Any]] = {
        buffer.name: {"port": port.name, "dtype": str(port.dtype), "shape": port.shape}
        for buffer, port in zip(program.with_role("input", "output"), ports, strict=True)
    }
    nbytes = {buffer: port.nbytes for buffer, port in zip(tensors, ports, strict=True)}  # even if less is read
    program = replace(program, buffers=tuple(replace(b, nbytes=nbytes.get(b.name, b.nbytes)) for b in program.buffers))

    read = {buffer for launch in program.run for buffer in launch.buffers}
    weights = sorted(program.with_role("constant"), key=lambda each: each.name not in read)
    places, file_bytes = cuda.offsets(weights, _HEADING_BYTES)
    # Another config lays them out otherwise, so a program can tell whether a file is for its launcher.
    digest = hashlib.sha256(repr([(each.name, each.nbytes) for each in weights]).encode()).hexdigest()[:16]
    heading = f"Exported by autotune: weights of layout {digest}"
    interface = _interface(program, tensors, ranges, [each for each in weights if each.name in read], places)
    macros = {"WEIGHTS_BYTES": cuda.size_t(file_bytes), "WEIGHTS_HEADING": f'"{heading}"'}
    macros |= _lists(ports, len(program.with_role("input")), ranges)
    interface = interface._replace(macros={**interface.macros, **macros})

    tuned = sum(choice.origin in ("log", "shipped") for choice in model.choices.values())
    about = [
        title,
        f"For {device.name}. Exported by autotune {VERSION}, with {tuned} of {len(model.choices)} workloads tuned.",
    ]
    own = {
        "model": title,
        "workloads": {str(task): config_of(choice) for task, choice in model.choices.items()},
        "weights": {"file": f"{name}.weights", "nbytes": file_bytes, "heading": heading},
    }
    details = tensors | {buffer: {"offset": offset} for buffer, offset in places.items()}
    details |= {each.name: {"bits": each.bits} for each in program.with_role("scalar")}
    makers = dict(
        zip((each.name for each in program.with_role("constant")), model.steps.constants.values(), strict=True)
    )
    return {
        **code_files(name, about, program, interface, device),
        f"{name}.json": description(name, WHOLE_VERSION, own, program, details, ranges, device),
        f"{name}.weights": _weights(heading, weights, makers),
    }


def _words(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def _in_identifiers(ranges: Sizes) -> Sizes:
    """A model's axes may have any text for a name."""
    renamed: dict[str, int] = {}
    for key, size in ranges.items():
        own = _words(key)
        while own in variables(*renamed.values()):
            own += "_"
        renamed[key] = between(own, lowest(size), highest(size), factor_of(size))
    return renamed


def _port_at(port: Port, sizes: Sizes) -> Port:
    return port._replace(shape=tuple(bound(length, sizes) for length in port.shape))


def _interface(
    program: Program,
    tensors: Mapping[str, Mapping[str, Any]],
    ranges: Sizes,
    kept: Sequence[Buffer],
    places: Mapping[str, int],
) -> cuda.Interface:
    """The `kept` weights, which calls read as they are, come first in the file. `prepare` copies them to `packed`."""
    comment = "Fills `packed` from a copy of the whole weights file, which may be freed once the stream has done that."
    prepare = cuda.Entry(comment, {"weights": "const void*", "packed": "void*"}, {}, cuda.offsets(kept)[1])
    buffers = (*(replace(each, role="packed") for each in kept), *program.buffers)
    interface = cuda.interface_of(replace(program, buffers=buffers), tensors, ranges, prepare)
    return interface._replace(places={name: ("weights", at) for name, at in places.items()} | dict(interface.places))


def _lists(ports: Sequence[Port], inputs: int, ranges: Sizes) -> dict[str, str]:
    """For a caller that serves any model: the arguments of `run` at the largest sizes."""
    largest = {key: highest(size) for key, size in ranges.items()}
    nbytes = [_port_at(port, largest).nbytes for port in ports]
    return {
        "INPUTS": str(inputs),
        "ARRAY_BYTES": f"{{{', '.join(map(str, nbytes))}}}  // the inputs, then the outputs, at the largest sizes",
        "ARRAYS(array)": ", ".join(f"(array)[{number}]" for number in range(len(ports))),
        "LARGEST_SIZES": "".join(f"{value}, " for value in largest.values()) + " // each with its comma",
    }


def _weights(heading: str, weights: Sequence[Buffer], makers: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    yield heading.encode().ljust(_HEADING_BYTES, b"\0")
    for buffer in weights:
        data = as_bytes(makers[buffer.name]())[: buffer.nbytes]
        yield data.data
        yield bytes(cuda.offsets([buffer])[1] - data.nbytes)
