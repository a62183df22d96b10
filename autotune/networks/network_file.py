"""The format of a saved network.

A reader ignores fields that it does not know, so a new field with a default keeps `FORMAT_VERSION` as it is. Anything
that an older reader would launch wrongly needs the next number. `Program` and `DeviceInfo` come under the same rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from autotune.execute.arguments import Port
from autotune.runtime.base import Device
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Buffer, Program
from autotune.spec.stored_sizes import Formula, with_sizes, with_table
from autotune.spec.tensor_file import TensorFile, write_tensors
from autotune.spec.version import VERSION

FORMAT, FORMAT_VERSION = "autotune.network", 1
_DESCRIPTION = "network.json"


class Description(msgspec.Struct):
    """Nothing is left to prepare. A tensor holds each constant, and a launch's `source` names the kernel's tensors."""

    device: DeviceInfo
    binary_format: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    program: Program
    formulas: list[Formula]


def write_network(
    path: Path,
    device: Device,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    program: Program,
    binaries: Sequence[bytes],
    read: Callable[[Buffer], Any],
) -> None:
    """`read` gives a buffer's bytes once the program is prepared. What only the packing needed is left out."""
    used = {name for launch in program.run for name in launch.buffers}
    weights = [replace(each, role="constant") for each in program.with_role("constant", "packed") if each.name in used]
    binary_of = {launch.source: binary for launch, binary in zip(program.launches, binaries, strict=True)}
    names = {source: f"kernel{n}" for n, source in enumerate(dict.fromkeys(each.source for each in program.run))}
    run = tuple(replace(launch, source=names[launch.source]) for launch in program.run)
    program = Program((*program.with_role("input", "output", "scratch", "scalar"), *weights), (), run)
    parts, formulas = with_table((tuple(_plain(inputs)), tuple(_plain(outputs)), program))
    code = {_DESCRIPTION: msgspec.json.encode(Description(device.info, device.binary_format, *parts, formulas))}
    for source, name in names.items():
        code |= {f"{name}.source": source.encode(), f"{name}.binary": binary_of[source]}
    sizes = {name: len(data) for name, data in code.items()} | {each.name: each.nbytes for each in weights}
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "autotune_version": VERSION}
    write_tensors(path.expanduser(), metadata, sizes, chain(code.values(), map(read, weights)))


def _plain(ports: Sequence[Port]) -> list[Port]:
    return [Port(port.name, port.shape, str(port.dtype)) for port in ports]


class NetworkFile:
    """Each part is checked as it is read, and a weight is read only when its function in `constants` is called."""

    def __init__(self, path: Path) -> None:
        file = TensorFile(path.expanduser())
        _check_format(path, file)
        file.check()
        try:
            stored = msgspec.json.decode(file.read(_DESCRIPTION).data, type=Description)
            inputs, outputs, program = with_sizes((stored.inputs, stored.outputs, stored.program), stored.formulas)
            kernels = [launch.source for launch in program.run]
            sources = {name: file.read(f"{name}.source").tobytes().decode() for name in set(kernels)}
        except (msgspec.DecodeError, UnicodeDecodeError, IndexError) as error:
            raise file.damaged(f"its description cannot be read ({error})") from None
        self.device, self.binary_format = stored.device, stored.binary_format
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.program = replace(program, run=tuple(replace(each, source=sources[each.source]) for each in program.run))
        self.constants = [partial(file.read, each.name) for each in program.with_role("constant")]
        binaries = {name: file.read(f"{name}.binary").tobytes() for name in sources}
        self.binaries = [binaries[name] for name in kernels]


def _check_format(path: Path, file: TensorFile) -> None:
    if file.metadata.get("format") != FORMAT:
        raise AutotuneError(f"{path} is not a saved network: load_network reads only what a network's save() wrote")
    version = file.metadata.get("version", "")
    if version != str(FORMAT_VERSION):
        writer = file.metadata.get("autotune_version", "of an unknown release")
        raise AutotuneError(
            f"{path} is a saved network of version {version or 'unknown'}, from autotune {writer}, and this release "
            f"({VERSION}) reads version {FORMAT_VERSION}: upgrade autotune, or save the network again with this release"
        )
