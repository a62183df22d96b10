"""`autotune.tune`."""

import itertools
import numbers
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.logs.files import LogWriter, PathLike, log_files
from autotune.measure.placement import DEFAULT_DEVICE_WAIT, Placement
from autotune.operators.task import Task
from autotune.schedule.knobs import Restrictions
from autotune.schedule.registry import templates
from autotune.schedule.sketch.derive import sketches
from autotune.search.interrupts import interrupted_by_sigterm
from autotune.search.options import Options
from autotune.search.progress import Progress
from autotune.search.session import Session
from autotune.search.task_search import NOT_REACHED, TuneResult
from autotune.search.tuners import TUNERS
from autotune.spec.device import DeviceInfo
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError, NoKernelError, suggestion

DEFAULT_LOG = "autotune.log"
DEFAULT_TRIALS = 96
DEFAULT_TIMEOUT = 10.0


class PartlyTunedError(NoKernelError):
    """Some task got no valid kernel. `results` has every task's outcome."""

    def __init__(self, results: list[TuneResult]) -> None:
        errors = list(dict.fromkeys(result.error for result in results if result.error))
        if len(late := [each for each in errors if each.endswith(NOT_REACHED)]) > 1:
            errors = [each for each in errors if not each.endswith(NOT_REACHED)]
            errors.append(f"the time budget did not reach {len(late):,} workloads, which have no valid kernel yet")
        super().__init__("\n".join(errors))
        self.results = results


def tune(
    tasks: Task | str | Iterable[Task | str],
    target: str | None = None,
    trials: int = DEFAULT_TRIALS,
    log: PathLike = DEFAULT_LOG,
    seed: int = 0,
    *,
    time_budget: float | str | None = None,
    tuner: str = "xgb",
    schedule: str | Sequence[str] | None = None,
    knobs: Restrictions | None = None,
    early_stopping: int | None = None,
    timeout: float | str = DEFAULT_TIMEOUT,
    progress: bool = True,
    warm_start: PathLike | Sequence[PathLike] = (),
    rpc: str | Sequence[str] | None = None,
    cluster: str | None = None,
    device: str | None = None,
    device_wait: float | str = DEFAULT_DEVICE_WAIT,
    tls_ca: PathLike | None = None,
    insecure: bool = False,
) -> list[TuneResult]:
    """Searches for each task's fastest kernel, and appends every trial to `log`.

    `trials` is per task and counts what the log already holds, so the same call resumes. `time_budget` is
    for the whole call and `timeout` for one trial, in seconds or as "90s", "10m" or "1h30m". `schedule` limits
    the search to some schedules, and `knobs` holds some knobs fixed. `early_stopping` ends a task after that
    many trials with no gain. The cost model starts from `log` and from the logs in `warm_start`. Under a time
    budget a task counts as often as it occurs in `tasks`, which may also map tasks to their counts. A loaded
    network's `tasks` bring the parts of its joined layers along, and end with a choice among their finalists by the
    time of the whole network.

    `rpc` measures on one or more servers, each "HOST:PORT", and `cluster` on the workers of a Dask scheduler or,
    given "local", on all of this machine's devices. `device` is part of a model's name, to pick among several.
    With no device for `device_wait`, `NoDeviceError` ends the run. A server beyond loopback needs `tls_ca`, the
    certificate to trust, or `insecure`.

    Returns one result for each task. If any got no valid kernel, the others are still tuned, and then
    `NoKernelError` is raised.
    """
    given: Iterable[Any] = [tasks] if isinstance(tasks, str) or not isinstance(tasks, Iterable) else tasks
    wanted = [Task.parse(task) for task in given]
    if tuner not in TUNERS:
        raise AutotuneError(f"unknown tuner {tuner!r}: {suggestion(str(tuner), TUNERS)}")
    options = Options(
        trials=_count("trials", trials),
        seed=int(seed),
        tuner=tuner,
        time_budget=None if time_budget is None else parse_seconds("time budget", time_budget),
        early_stopping=None if early_stopping is None else _count("early stopping", early_stopping),
        knobs=knobs,
        warm_start=log_files([warm_start] if isinstance(warm_start, str | os.PathLike) else warm_start),
    )
    placement = Placement(
        target, rpc=rpc, cluster=cluster, device=device, device_wait=device_wait, tls_ca=tls_ca, insecure=insecure
    )
    trial_seconds, distinct = parse_seconds("timeout", timeout), Counter(wanted)
    counts = tasks if isinstance(tasks, Mapping) else getattr(tasks, "counts", {})
    for task, count in counts.items():
        distinct[Task.parse(task)] = _count("a task's count", count)
    rivals = sum((each() for each in getattr(counts, "rivals", ())), Counter[Task]())
    further, distinct = len(rivals.keys() - distinct.keys()), distinct | rivals
    writer = LogWriter(log)
    with interrupted_by_sigterm(), closing(placement.open(trial_seconds)) as measurer:
        options = replace(options, schedules=_patterns(schedule or (), distinct, measurer.device))
        if progress:
            print(f"Tuning on {placement} ({measurer.device.name}), logging to {writer.path}", file=sys.stderr)
        if progress and further:
            print(f"Workloads that are also tuned, as the other side of a join: {further}", file=sys.stderr)
        with closing(Progress(len(distinct), trials, progress)) as bar:
            finals = [partial(each, placement.local) for each in getattr(counts, "finals", ()) if placement.local]
            session = Session(measurer, writer, options, bar)
            by_task = {result.task: result for result in session.run(distinct, rivals=rivals, networks=finals)}
    results = [by_task[task] for task in wanted]
    if any(result.error for result in results):
        raise PartlyTunedError(results)
    return results


def _count(name: str, value: int) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise AutotuneError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _patterns(given: str | Sequence[str], tasks: Iterable[Task], device: DeviceInfo) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        names: dict[str, None] = {}
        for schedule in itertools.chain(templates(), (each for task in tasks for each in sketches(task, device))):
            if schedule.matches(pattern):
                break
            names[schedule.name] = None
        else:
            raise AutotuneError(f"unknown schedule {pattern!r}: {suggestion(pattern, names)}")
    return patterns
