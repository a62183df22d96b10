"""Measures on a device of this machine: a pool of processes compiles, and one more checks and times."""

import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from autotune.measure import messages
from autotune.measure.checker import checker_source
from autotune.measure.harness import problem_bytes, program_bytes
from autotune.measure.process import Worker, WorkerFault
from autotune.measure.protocol import WHOLES, Measurement, Problem
from autotune.measure.threads import switch_quickly
from autotune.measure.turns import exclusive_use
from autotune.runtime.base import usable_cores
from autotune.runtime.cache import limit_bytes
from autotune.runtime.memory import host_bytes, require_memory
from autotune.runtime.targets import Target, describe
from autotune.spec.errors import DeviceError
from autotune.spec.program import Program

_TRIAL_ROUNDS = 3
_FINAL_ROUNDS = 9
_MOST_COMPILERS = 32
_LEAST_COMPILE_SECONDS = 30

Binary = bytes | Measurement  # or why there is none


class LocalMeasurer:
    def __init__(self, target: Target, timeout: float, compile_timeout: float | None = None) -> None:
        limit_bytes()  # a bad setting is reported here, not as every config's compile error
        self.device = describe(target)
        self.shares_host = self.device.is_cpu
        self.parallelism = min(usable_cores(), _MOST_COMPILERS)
        self._target, self._timeout = target, timeout
        self._compile_timeout = compile_timeout or max(timeout, _LEAST_COMPILE_SECONDS)
        self._runner = Worker(target, self.device.architecture, measures=True)
        self._compilers = [Worker(target, self.device.architecture, measures=False) for _ in range(self.parallelism)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._compile_threads = ThreadPoolExecutor(self.parallelism)
        self._trial_threads = ThreadPoolExecutor(8 * self.parallelism)
        self._binary = lru_cache(maxsize=256)(self._start_compiling)
        self._device_free = threading.Lock()
        self._closed = threading.Event()
        self._compiling = 0
        self._quiet = threading.Condition()
        self._problems: dict[Problem, int] = {}
        self._numbers = itertools.count()
        self._restore_switching = switch_quickly()
        self._trial_threads.submit(self._start_runner)

    def _start_runner(self) -> None:
        with self._device_free:
            self._runner.start()

    def submit(
        self, problem: Problem, programs: Sequence[Program], timeout: float | None = None
    ) -> list[Future[Measurement]]:
        def trial(program: Program, binaries: list[Future[Binary]]) -> Measurement:
            return self._measure(problem, [program], [binaries], _TRIAL_ROUNDS, timeout)[0]

        compiled = self._begin(problem, programs)
        return [self._trial_threads.submit(trial, *each) for each in zip(programs, compiled, strict=True)]

    def compare(
        self, problem: Problem, programs: Sequence[Program], timeout: float | None = None
    ) -> Future[list[Measurement]]:
        def finals(compiled: list[list[Future[Binary]]]) -> list[Measurement]:
            results = self._measure(problem, programs, compiled, _FINAL_ROUNDS, timeout)
            if len(results) == len(programs):
                return results
            # One of them took the worker down: find out which.
            pairs = zip(programs, compiled, strict=True)
            return [self._measure(problem, [p], [c], _FINAL_ROUNDS, timeout)[0] for p, c in pairs]

        return self._trial_threads.submit(finals, self._begin(problem, programs))

    def _begin(self, problem: Problem, programs: Sequence[Program]) -> list[list[Future[Binary]]]:
        if problem not in self._problems:
            self._problems[problem] = next(self._numbers)
            # Into the compile cache, while the first programs compile.
            self._binary(checker_source(self.device.kind, self.shares_host, problem, problem.dtype))
        return [[self._binary(launch.source) for launch in program.launches] for program in programs]

    def _start_compiling(self, source: str) -> Future[Binary]:
        def ended(_: object) -> None:
            with self._quiet:
                self._compiling -= 1
                self._quiet.notify_all()

        with self._quiet:
            self._compiling += 1
        future = self._compile_threads.submit(self._compile, source)
        future.add_done_callback(ended)
        return future

    def _compile(self, source: str) -> Binary:
        compiler = self._idle.get()
        try:
            compiler.start()
            reply = compiler.ask(messages.Compile(source), self._compile_timeout)
            return Measurement("compile_error", message=reply.error) if reply.error else reply.binary
        except WorkerFault as fault:
            return Measurement("timeout" if fault.timed_out else "compile_error", message=f"compiling: {fault}")
        except DeviceError:  # no fault of the source, so its next trial should compile it afresh
            self._binary.cache_clear()
            raise
        finally:
            self._idle.put(compiler)

    def _measure(
        self,
        problem: Problem,
        programs: Sequence[Program],
        compiled: list[list[Future[Binary]]],
        rounds: int,
        timeout: float | None,
    ) -> list[Measurement]:
        """One measurement for each program or, after a fault that ends them all, just one."""
        outcomes = [[future.result() for future in own] for own in compiled]
        if failures := [outcome for own in outcomes for outcome in own if isinstance(outcome, Measurement)]:
            return failures[:1]
        self._check_room(problem, programs)
        binaries = [[outcome for outcome in own if isinstance(outcome, bytes)] for own in outcomes]
        with self.device_to_itself(), ExitStack() as held:
            if (number := self._problems.get(problem)) is None:
                raise CancelledError
            self._runner.start()
            is_new, whole = number not in self._runner.problems, WHOLES.get(problem, problem)
            if is_new and self._runner.held is not whole:  # other tuners need not wait for the pipe
                self._runner.set_up(messages.Hold(whole))
                self._runner.held = whole
            held.enter_context(exclusive_use(self._target, self._closed))
            if is_new:
                inputs, keep = {name: data.nbytes for name, data in problem.inputs.items()}, [*self._problems.values()]
                self._runner.set_up(messages.Load(number, inputs, problem.expected.nbytes, keep))
                self._runner.problems.add(number)
            return self._run(messages.Measure(number, list(programs), binaries, rounds), timeout or self._timeout)

    def _check_room(self, problem: Problem, programs: Sequence[Program]) -> None:
        """This process and the worker each hold the problem. A third copy is the message, and then a CPU's buffers."""
        inputs, expected = sum(data.nbytes for data in problem.inputs.values()), problem.expected.nbytes
        third = inputs + expected
        if self.shares_host:
            third = problem_bytes(self.device, inputs, expected)
            third += sum(program_bytes(self.device, inputs, program) for program in programs)
        require_memory("timing the workload", 2 * (inputs + expected) + third, host_bytes(), "this machine")

    @contextmanager
    def device_to_itself(self) -> Iterator[None]:
        """Holds back other trials and, where they share the device's cores, the compilers."""
        with self._device_free, ExitStack() as held:
            if self.shares_host:
                held.enter_context(self._quiet)
                self._quiet.wait_for(lambda: not self._compiling)
            yield

    def _run(self, request: messages.Measure, timeout: float) -> list[Measurement]:
        try:
            reply = self._runner.ask(request, timeout * len(request.programs))
        except WorkerFault as fault:
            return [Measurement("timeout" if fault.timed_out else "runtime_error", message=str(fault))]
        results = [Measurement("runtime_error", message=reply.error)] if reply.error else reply.measurements
        if any(result.status != "ok" for result in results):
            self._runner.stop()  # a CUDA error sticks, and a stray write may have hit the inputs
        return results

    def forget(self, problem: Problem) -> None:
        self._problems.pop(problem, None)
        if self._runner.held is problem:
            self._runner.held = None

    def close(self) -> None:
        self._closed.set()
        self._restore_switching()
        self._problems.clear()
        for threads in (self._compile_threads, self._trial_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in (self._runner, *self._compilers):
            worker.close()
