"""Where a network's time goes, with each kernel timed in its place."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from autotune.jobs.roofline import roofline
from autotune.operators.task import Task
from autotune.runtime.base import Device, Handle
from autotune.spec.sizes import Sizes, bound

if TYPE_CHECKING:
    from autotune.networks.network import Network

_ROUNDS = 7


@dataclass
class KernelTime:
    """The times and counts are those of one launch. A workload's roofline stands at the slowest of its kernels."""

    workload: str
    schedule: str
    kernel: str
    launches: int
    seconds: float
    share: float  # that all its launches have of the network's time
    roofline: float | None = None
    limit: str | None = None
    flops: int | None = None
    nbytes: int | None = None


def breakdown(network: "Network", device: Device, ends: tuple[Handle, ...], sizes: Sizes) -> list[KernelTime]:
    """The largest share first. `ends` are the inputs and outputs."""
    times = device.profile(network.executor_on(device).workspace.calls(ends, sizes), sizes, _ROUNDS)
    launches = zip(network.program.run, network.origins, strict=True)
    timed = zip(((launch.name, step) for launch, step in launches if bound(launch.grid[0], sizes)), times, strict=True)
    samples: dict[tuple[Task, str], dict[tuple[int, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for step, own in groupby(timed, key=lambda each: each[0][1]):
        at = {name: bound(size, sizes) for name, size in step.sizes if name in step.task.ranges}
        choice = network.choices[step.task]
        serving = (name for most, name, _ in choice.cover if all(at[each] <= most[each] for each in most))
        kernels = samples[step.task.at(at) if at else step.task, next(serving, choice.schedule)]
        for position, ((name, _), seconds) in enumerate(own):
            kernels[position, name].append(seconds)
    rows, total = [], sum(times) or 1.0
    for (task, schedule), kernels in samples.items():
        slowest = max(kernels.values(), key=sum)
        for (_, name), seconds_of in kernels.items():
            spent, count = sum(seconds_of), len(seconds_of)
            rows.append(row := KernelTime(str(task), schedule, name, count, spent / count, spent / total))
            if seconds_of is slowest:
                row.flops, row.nbytes, row.roofline, row.limit = roofline(task, device.info)
    return sorted(rows, key=lambda row: -row.share)
