"""Runs exported CUDA launchers on recorded_cuda_runtime.c, in the current folder."""

import json
import re
import subprocess
from itertools import pairwise
from pathlib import Path

from autotune.jobs.export.bundle import fenced
from autotune.runtime.base import as_bytes
from autotune.spec.program import TensorMap
from autotune.spec.sizes import highest

RECORDER = Path(__file__).with_name("recorded_cuda_runtime.c")
EXAMPLE = Path(__file__).parents[1] / "examples/run_network.c"


def driver_calls(launch):
    yield from [["shared", launch.shared_bytes]] * bool(launch.shared_bytes)
    for recipe in (each for each in launch.arguments if isinstance(each, TensorMap)):
        window = vars(recipe.window).values() if recipe.window else ()
        layout = map(list, (recipe.shape, recipe.byte_strides, recipe.box, *window))
        yield ["im2col" if window else "tiled", max(16, recipe.swizzle_bytes), *layout]
    yield [
        "launch",
        launch.grid[0],
        launch.block[0],
        launch.shared_bytes,
        launch.cluster,
        launch.dependent,
        *launch.scalars,
    ]


def recorder_for(launches):
    """The words for nvcc that link it into a program that makes those launches."""
    places = ", ".join(f"{{{len(launch.arguments)}, {len(launch.scalars)}}}" for launch in launches)
    Path("places.c").write_text(f"const unsigned scalar_places[][2] = {{{places}}};")
    wraps = [f"-Xlinker=--wrap={name}" for name in re.findall(r"__wrap_(\w+)", RECORDER.read_text())]
    return [RECORDER, "places.c", *wraps]


def check_example(network):
    """On the export named `network` in out/, it launches what that Python network does, and on the same data."""
    program = fenced(network.program).at({name: highest(size) for name, size in network.ranges.items()})
    options = json.loads(Path("out/network.json").read_text())["compile_options"]
    sources = ["-I", "out", EXAMPLE, "out/network.cu", "-DWITH_MEMORY", *recorder_for(program.launches)]
    subprocess.run(["nvcc", *options, "--no-device-link", *sources, "-o", "run"], check=True)
    *lines, time = subprocess.check_output(["./run", "out/network.weights"], text=True).splitlines()
    calls = list(map(json.loads, lines))
    assert time == "0.0 us a call"
    assert [c for c in calls if c[0] != "memory"] == [c for launch in program.launches for c in driver_calls(launch)]

    makers = zip(program.with_role("constant"), network._steps.constants.values(), strict=True)
    starts = {buffer.name: as_bytes(make())[: min(8, buffer.nbytes)].tobytes() for buffer, make in makers}
    kernels, addresses = {}, {}
    for launch, (_, kernel, *pointers) in zip(program.launches, (c for c in calls if c[0] == "memory"), strict=True):
        assert kernels.setdefault(kernel, launch.source) == launch.source
        for argument, name, (address, word) in zip(launch.arguments, launch.buffers, pointers, strict=True):
            start = address - getattr(argument, "start", 0)
            assert addresses.setdefault(name, start) == start
            assert start != address or word.to_bytes(8, "little").startswith(starts.get(name, b""))
    spans = sorted((addresses[each.name], each.nbytes) for each in program.buffers if each.name in addresses)
    assert all(start + nbytes <= later for (start, nbytes), (later, _) in pairwise(spans))
    return program
