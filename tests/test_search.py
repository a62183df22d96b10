"""The tuning loop on a simulated device, whose times are a function of a program's text."""

import math
import os
import random
import signal
import statistics
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import H100, PRODUCTS, record_of, space_of
from replay import ReplaySession
from simulated_search import DENSE, Simulated, hashed_seconds, run, trials_in

import autotune
from autotune import Task
from autotune.codegen.kernels.map import Map
from autotune.logs.best import ranked
from autotune.logs.files import LogWriter, read_logs, write_log
from autotune.schedule.registry import Schedule, register
from autotune.schedule.space import Candidate
from autotune.search.acquisition import by_acquisition
from autotune.search.cost_model import CostModel
from autotune.search.interrupts import interrupted_by_sigterm
from autotune.search.options import Options
from autotune.search.session import Session
from autotune.spec.errors import DeviceMemoryError

COPY = "contiguous:shape=4096,perm=0"


def toy_schedule(sizes):
    """One knob, which shows in a program as its block size."""

    def stages(task, device, knobs):
        return [Map(task.definition.output, (1,), knobs.choice("threads", sizes))]

    return Schedule("toy.copy", "contiguous", lambda task, _: str(task) == COPY, stages, lambda *_: [{}])


def threads_of(program):
    return program.run[0].block[0]


AMPERE = replace(H100, capability=80)
FIVE = {"schedules": ["toy"]}
register(toy_schedule((32, 64, 96, 128, 160)))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "search.log"


def test_the_sides_of_a_join_are_timed_after_any_pick_and_keep_their_gain(log):
    task, pace = Task.parse(COPY), [1]

    def network(programs, _):
        pace[0] = 3  # the device drifts
        return dict.fromkeys(programs, 0)

    measurer = Simulated(lambda program: pace[0] * hashed_seconds(program))
    [before] = run(log.with_name("other.log"), [COPY], measurer, trials=8, tuner="random")
    session = Session(measurer, LogWriter(log), Options(8, tuner="random"))
    [result] = session.run({task: 1}, rivals=[task], networks=[network])
    assert len([*read_logs([log])][-1].record.result.seconds) == 3  # one for each turn
    assert before.default_seconds > before.seconds
    later = (result.seconds / 3, result.default_seconds / 3)
    assert later == pytest.approx((before.seconds, before.default_seconds), rel=1e-4)  # a log keeps five digits


@pytest.mark.parametrize("tuner", ["xgb", "random", "grid"])
def test_a_small_space_runs_out(log, tuner):
    [result] = run(log, [COPY], Simulated(lambda p: 1 / threads_of(p), device=AMPERE), trials=1000, tuner=tuner, **FIVE)
    assert (result.trials, result.knobs, result.default_seconds) == (5, {"threads": 160}, 1 / 32)
    assert len(trials_in(log)) == 5


@pytest.mark.parametrize("tuner", ["xgb", "random", "grid"])
def test_the_default_comes_first_and_resuming_repeats_nothing(log, tuner):
    run(log, [DENSE], trials=10, tuner=tuner)
    [result] = run(log, [DENSE], trials=24, tuner=tuner)
    records = trials_in(log)
    assert records[0].config.knobs == space_of(DENSE, H100).default.knobs
    assert result.trials == len({record.config.key for record in records}) == len(records) == 24
    before = log.read_bytes()
    assert run(log, [DENSE], trials=24, tuner=tuner) == [result]
    assert log.read_bytes() == before


def test_a_seed_fixes_the_search(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run(tmp_path / name, [DENSE], trials=24, seed=seed)
    a, b, c = ([record.config for record in trials_in(tmp_path / name)] for name in "abc")
    assert a == b != c


def test_one_lucky_timing_does_not_win(log):
    lucky, true = {32: 2, 64: 1.05, 96: 0.95, 128: 1.0, 160: 2}, {32: 2, 64: 1.05, 96: 1.5, 128: 1.0, 160: 2}
    measurer = Simulated(lambda p: lucky[threads_of(p)], lambda p: true[threads_of(p)], AMPERE)
    assert run(log, [COPY], measurer, trials=5, **FIVE)[0].knobs == {"threads": 128}


def winner_in(log):
    return ranked(read_logs([log]))[0].record.config.key


def toy(threads):
    return space_of(COPY, AMPERE).restore("toy.copy", {"threads": threads})


def favouring(candidate):
    program = candidate.plan.program()
    return Simulated(lambda each: 1 if each == program else 2, device=candidate.plan.device)


@pytest.mark.parametrize("origin", ["log", "shipped", "nearest"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_search_starts_from_what_runs_untuned(log, tmp_path, monkeypatch, origin, is_resumed):
    if is_resumed:
        run(log, [DENSE], trials=2, tuner="random")
    logged = f"{DENSE},weight=constant" if origin == "nearest" else DENSE
    odd = space_of(DENSE, H100, "dense.simt").default
    (hub := tmp_path / "hub").mkdir()
    write_log(hub / "cuda-h100-132cu.jsonl", [record_of(logged, odd)])
    monkeypatch.setenv("AUTOTUNE_LOGS" if origin == "log" else "AUTOTUNE_SHIPPED_LOGS", str(hub))
    [result] = run(log, [DENSE], favouring(odd), trials=2, tuner="random")
    assert (winner_in(log), result.trials, result.default_seconds) == (odd.key, 2, 2)
    assert is_resumed or trials_in(log)[0].config.key == odd.key
    before = log.read_bytes()
    run(log, [DENSE], trials=2, tuner="random")
    assert log.read_bytes() == before


def test_a_narrow_winner_has_to_beat_the_untuned_config_twice(log):
    finals = iter([{32: 1, 64: 0.99}, {32: 1, 64: 1.1}])

    class Noisy(Simulated):
        def compare(self, problem, programs):
            times = next(finals)
            return self._later(lambda: [self._measurement(times.get(threads_of(each), 2)) for each in programs])

    write_log(applied := log.with_name("applied.log"), [record_of(COPY, toy(32))])
    with autotune.apply_best(applied):
        run(log, [COPY], Noisy(lambda p: 1, device=AMPERE), trials=5, **FIVE)
    assert winner_in(log) == toy(32).key


def test_a_restricted_search_neither_displaces_a_faster_winner_nor_hides_a_loss(log):
    measurer = Simulated(lambda p: {64: 3, 160: 1}.get(threads_of(p), 2), device=AMPERE)
    run(log, [COPY], measurer, trials=1, knobs={"threads": 160}, **FIVE)
    with pytest.warns(autotune.AutotuneWarning, match="takes 1.50 times as long as untuned"):
        write_log(applied := log.with_name("applied.log"), [record_of(COPY, toy(32))])
        with autotune.apply_best(applied):
            run(log.with_name("b.log"), [COPY], measurer, trials=1, knobs={"threads": 64}, **FIVE)
    [result] = run(log, [COPY], measurer, trials=1, knobs={"threads": 64}, **FIVE)
    assert (result.knobs, winner_in(log)) == ({"threads": 64}, toy(160).key)


def test_two_tuners_with_one_seed_share_the_trials(log):
    together, options = threading.Barrier(2), {"trials": 16, "tuner": "grid", "schedules": ["dense.simt"]}

    class InStep(Simulated):
        has_met = False

        def submit(self, problem, programs):
            if not self.has_met:
                self.has_met = together.wait(20) >= 0
            return super().submit(problem, programs)

    other = threading.Thread(target=run, args=(log, [DENSE], InStep(delay=0.01)), kwargs=options)
    other.start()
    run(log, [DENSE], InStep(delay=0.01), **options)
    other.join()
    trials = trials_in(log)
    assert 16 <= len(trials) == len({record.config.key for record in trials}) < 32
    assert winner_in(log) == min(trials, key=lambda record: record.seconds).config.key


def test_finals_that_the_surroundings_spoil_are_held_again(log):
    faults = [DeviceMemoryError("out of memory")]

    def final(program):
        if faults:
            raise faults.pop()
        return 1

    run(log, [COPY], Simulated(lambda p: 2, final, AMPERE), trials=1, **FIVE)
    assert [entry.record.seconds for entry in read_logs([log])] == [2, 1]


def test_sigterm_ends_a_search_as_ctrl_c_does(log, monkeypatch):
    class Terminated(Simulated):
        def compare(self, problem, programs):
            os.kill(os.getpid(), signal.SIGTERM)

        def close(self):
            pass

    monkeypatch.setattr("autotune.search.tune.Placement.open", lambda *_: Terminated(device=AMPERE))
    with pytest.raises(KeyboardInterrupt):
        autotune.tune(COPY, "opencl", 3, log, schedule="toy", progress=False)
    assert [record.is_ok for record in trials_in(log)] == [True] * 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("is_sigterm", [False, True])
def test_an_interrupt_that_lands_in_a_finalizer_is_not_lost(is_sigterm):
    class Unlucky:
        def __del__(self):
            (signal.getsignal(signal.SIGTERM) if is_sigterm else signal.default_int_handler)(0, None)

    with pytest.raises(KeyboardInterrupt), interrupted_by_sigterm():
        Unlucky()
        time.sleep(60)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_when_every_finalist_turns_out_wrong_the_next_best_is_confirmed(log):
    final = lambda p: 1 / threads_of(p) if threads_of(p) == 64 else "wrong_result"  # noqa: E731
    [result] = run(log, [COPY], Simulated(lambda p: 1 / threads_of(p), final, AMPERE), trials=5, **FIVE)
    assert result.knobs == {"threads": 64}


def test_failures_are_logged_and_named(log):
    [result] = run(log, [COPY], Simulated(lambda p: "timeout", device=AMPERE), trials=5, **FIVE)
    assert "5 timeout; the first: simulated" in result.error
    assert [record.result.status for record in trials_in(log)] == ["timeout"] * 5


def test_a_fault_of_the_surroundings_is_no_record(log):
    def out_of_memory(program):
        raise DeviceMemoryError("out of memory")

    [result] = run(log, [DENSE], Simulated(out_of_memory), trials=500)
    assert "out of memory" in result.error
    assert trials_in(log) == []


def test_no_legal_config_names_the_limit(log):
    cramped = Simulated(device=replace(H100, shared_bytes=1024))
    [result] = run(log, [DENSE], cramped, trials=8, schedules=["mma"])
    assert "no legal config" in result.error
    assert "1024 bytes of shared memory" in result.error


def test_an_author_hears_once_that_their_kernel_fails_though_a_sketch_wins(log):
    @autotune.workload
    def twice(n: int):
        x = autotune.tensor("x", (n,))
        return autotune.compute((n,), lambda i: 2 * x[i])

    @autotune.template(twice, "cuda")
    def mistyped(task, knobs):
        return autotune.Source("oops", "twice", grid=1, block=knobs.choice("block", [32, 64]))

    measurer = Simulated(lambda program: "compile_error" if "oops" in program.run[0].source else 1e-5)
    with pytest.warns(autotune.AutotuneWarning, match=r"twice.mistyped with {'block': \d+}: compile_error") as warned:
        [result] = run(log, [str(twice(64))], measurer, trials=40, tuner="random")
    assert result.schedule == "sketch.map"
    assert (len(warned), sum(not record.is_ok for record in trials_in(log))) == (1, 2)


def test_early_stopping(log):
    assert run(log, [DENSE], Simulated(lambda p: 1.0), trials=500, early_stopping=12)[0].trials == 13


def test_tasks_of_different_operators_overlap_on_a_gpu(log):
    measurer = Simulated(delay=0.01)
    measurer.shares_host = False
    results = run(log, [DENSE, PRODUCTS[6], PRODUCTS[5], "contiguous:shape=64x64,perm=1x0"], measurer, trials=20)
    assert [(result.trials, result.error) for result in results] == [(20, None)] * 4


def test_one_model_learns_from_one_operator_about_another():
    def seconds(plan):
        return plan.estimated_seconds * (1 + 4 * (plan.features["threads"] > 128))

    rng, model = random.Random(0), CostModel(0)
    for candidate in space_of(DENSE, H100).sample(rng, 200):
        model.add(candidate.plan, seconds(candidate.plan))
    model.fit()
    plans = [candidate.plan for candidate in space_of(f"{PRODUCTS[9]},dtype=float16", H100).sample(rng, 100)]
    errors = [abs(math.log(guess / seconds(plan))) for plan, guess in zip(plans, model.predict(plans), strict=True)]
    assert statistics.mean(errors) < 0.2


@pytest.mark.parametrize("workload", [PRODUCTS[0], f"{PRODUCTS[2]},dtype=float16"])
def test_awkward_shapes_have_tiles_worth_searching(workload):
    assert len({candidate.key for candidate in space_of(workload, H100).sample(random.Random(0), 300)}) > 200


def test_few_tiles_are_split_and_many_are_not():
    def splits(workload):
        return {c.knobs["split_k"] for c in space_of(workload, H100).suggestions}

    assert max(splits("dense:m=64,n=64,k=8192,dtype=float16")) >= 8
    assert splits("dense:m=8192,n=8192,k=8192,dtype=float16") == {1}


def test_a_new_shape_starts_from_what_another_log_taught(tmp_path):
    def seconds(program):
        return 1e-5 * (1 if program.run[-1].block == (416,) else 3)

    def first_fast_trial(name, workload, **options):
        run(tmp_path / name, [workload], Simulated(seconds), schedules=["dense.wgmma"], **options)
        return next((n for n, record in enumerate(trials_in(tmp_path / name)) if record.seconds < 2e-5), math.inf)

    assert first_fast_trial("old.log", DENSE, trials=60, tuner="random") < 60
    other = DENSE.replace("m=256", "m=640")
    assert first_fast_trial("warm.log", other, trials=9, warm_start=[tmp_path / "old.log"]) == 1


class OnKnobs(Simulated):
    """For a `ReplaySession`, which hands over candidates."""

    def __init__(self, factor):
        super().__init__(lambda candidate: candidate.plan.estimated_seconds * factor(candidate.knobs))


@pytest.mark.parametrize("seed", range(2))
def test_a_well_rated_shape_is_tried_though_its_relatives_are_slow(log, seed):
    def factor(knobs):
        if (knobs["tile_m"], knobs["tile_n"], knobs["split_k"]) != (64, 32, 1):
            return 1
        return 0.7 if knobs["multicast"] == "none" else 1.6

    task = Task.parse("dense:m=392,n=512,k=2048,dtype=float16")
    session = ReplaySession(OnKnobs(factor), LogWriter(log), Options(64, seed, schedules=["dense.wgmma"]))
    assert factor(session.run({task: 1})[0].knobs) == 0.7


def test_acquisition_looks_near_a_lucky_trial_and_away_from_an_awaited_one():
    def config(**knobs):
        return Candidate(None, dict.fromkeys("abcdef", 0) | knobs, {}, None)

    model = SimpleNamespace(predict=lambda plans: [1.0] * len(plans))
    fast, slow = config(), config(a=1, b=1, c=1, d=1)
    by_slow, left, right = config(a=1, b=1, c=1, d=1, e=1), config(e=1), config(f=1)
    measured = {fast: 1.0, slow: 2.0}
    assert list(by_acquisition([by_slow, left, right], measured, [], model))[2] is by_slow
    assert next(by_acquisition([left, right], measured, [config(e=1, a=2)], model)) is right
    assert next(by_acquisition([left, right], measured, [config(f=1, a=2)], model)) is left


def test_a_knob_at_its_limit_follows_a_limit_that_rises():
    space = space_of("dense:m=4096,n=4096,k=4096,dtype=float16", H100, "dense.wgmma")
    parent = space.adapt("dense.wgmma", {"tile_m": 128, "tile_n": 64, "boxes": 2, "stages": 16})
    halved = {each.knobs["stages"] for each in space.neighbours(parent) if each.knobs["boxes"] == 1}
    assert (parent.knobs["stages"], halved) == (4, {4, 8})


def test_large_clusters_leave_compute_units_idle():
    def waves(m):
        space = space_of(f"dense:m={m},n=256,k=8192,dtype=float16", H100, "dense.wgmma")
        return space.adapt("dense.wgmma", {"tile_m": 128, "tile_n": 256, "split_k": 4, "stages": 4}).plan.features[
            "waves"
        ]

    assert waves(30 * 128) == 1 < waves(33 * 128)
