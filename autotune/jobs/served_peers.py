"""Times the vendor libraries for a server's tuner, in a process of their own: the server never opens the device."""

import subprocess
import sys

import msgspec

from autotune.measure.local import LocalMeasurer
from autotune.measure.messages import private_stdout
from autotune.measure.process import SET_UP_SECONDS, python_command
from autotune.measure.protocol import Measurement, Problem
from autotune.measure.remote import wire
from autotune.runtime.targets import Target
from autotune.spec.errors import AutotuneError, WorkloadError


class _Job(msgspec.Struct):
    target: Target
    problem: Problem
    trials: wire.Trials


def time_with_peers(measurer: LocalMeasurer, target: Target, problem: Problem, trials: wire.Trials) -> wire.Results:
    """For programs that have passed the measurer's check. After a failure it gives no measurements."""
    job = wire.encode(_Job(target, problem, trials))
    with measurer.device_to_itself():
        try:
            done = subprocess.run(python_command(__name__), input=job, capture_output=True, timeout=SET_UP_SECONDS)
        except subprocess.TimeoutExpired:
            return wire.Results([], note=f"the vendor libraries gave no answer in {SET_UP_SECONDS} s")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return wire.Results([], note=f"the vendor libraries ended with status {done.returncode}. {last_words}")
    return wire.decode(done.stdout, wire.Results)


def _answer(job: _Job) -> wire.Results:
    from autotune.jobs.side_by_side import time_side_by_side
    from autotune.operators.task import Task

    try:
        task = Task.parse(job.trials.peers_of)
    except WorkloadError:  # a user's own
        return wire.Results([])
    programs = {f"program {number}": program for number, program in enumerate(job.trials.programs)}
    try:
        times, peers = time_side_by_side(task, job.target, job.problem, programs, with_torch_compile=False)
    except AutotuneError as error:
        return wire.Results([], note=str(error))
    return wire.Results([Measurement("ok", (times[name],)) for name in programs], peers)


def main() -> None:
    with private_stdout() as replies:
        replies.write(wire.encode(_answer(wire.decode(sys.stdin.buffer.read(), _Job))))
