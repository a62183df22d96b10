import asyncio
import threading
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import CPU, H100, assert_right, cpu_info, normal, numpy_dense, record_of, space_of

import autotune
from autotune import AutotuneWarning, ops
from autotune.codegen.plan import Plan
from autotune.dispatch.untuned import untuned
from autotune.execute.executor import executor_for
from autotune.logs.files import write_log
from autotune.ops import families, products, repeats
from autotune.runtime.targets import open_device, resolve

WORKLOAD = "dense:m=24,n=48,k=32"
pytestmark = pytest.mark.filterwarnings("ignore:.*is not tuned:autotune.AutotuneWarning")


@pytest.fixture
def configs():
    return space_of(WORKLOAD, cpu_info()).suggestions[1:3]


@pytest.fixture
def logs(tmp_path, configs):
    for name, candidate in zip("ab", configs, strict=True):
        write_log(tmp_path / f"{name}.log", [record_of(WORKLOAD, candidate)])
    return tmp_path / "a.log", tmp_path / "b.log"


def chosen(workload=WORKLOAD):
    choice = autotune.explain(workload, CPU)
    return choice.knobs if choice.origin == "log" else choice.origin


def test_contexts_nest_and_the_process_and_environment_come_after(logs, configs, tmp_path, monkeypatch):
    (tmp_path / "empty.log").touch()
    assert chosen() == "default"
    with autotune.apply_best(logs[0]):
        with autotune.apply_best(logs[1]):
            assert chosen() == configs[1].knobs
        with autotune.apply_best(tmp_path / "empty.log"):
            assert chosen() == configs[0].knobs
    assert chosen() == "default"
    monkeypatch.setenv("AUTOTUNE_LOGS", str(logs[0]))
    assert chosen() == configs[0].knobs
    autotune.use_logs(logs[1])
    assert chosen() == configs[1].knobs
    with autotune.apply_best(logs[0]):
        assert chosen() == configs[0].knobs


def test_a_context_is_local_to_its_thread_and_async_task(logs, configs):
    seen = []
    with autotune.apply_best(logs[0]):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()

    async def use(log):
        with autotune.apply_best(log):
            await asyncio.sleep(0.01)
            return chosen()

    async def both():
        return await asyncio.gather(*map(use, logs))

    assert seen + asyncio.run(both()) == ["default", configs[0].knobs, configs[1].knobs]


def test_operators_follow_the_logs_at_each_call_and_build_binds_once(logs, configs):
    x, w = normal(24, 32), normal(48, 32)
    for log, candidate in zip(logs, configs, strict=True):
        with autotune.apply_best(log):
            assert_right(ops.dense(x, w, target=CPU), numpy_dense(x, w))
            kernel = autotune.build(WORKLOAD, CPU)
        expected = executor_for(open_device(resolve(CPU)), candidate.plan.program())
        assert list(products._calls.values())[-1].executor is expected
        assert kernel.choice.knobs == candidate.knobs
        assert_right(kernel(x, w), numpy_dense(x, w))


def test_a_folder_of_logs(logs, configs):
    logs[1].unlink()
    with autotune.apply_best(logs[0].parent):
        assert chosen() == configs[0].knobs


def test_other_types_shapes_and_devices_are_not_taken_as_tuned(tmp_path, configs):
    half = f"{WORKLOAD},dtype=float16"
    records = [record_of(half, space_of(half, H100).default), record_of("dense:m=256,n=256,k=256", configs[0])]
    records.append(record_of(WORKLOAD, configs[0], device=replace(cpu_info(), name="Another CPU")))
    write_log(tmp_path / "other.log", records)
    with autotune.apply_best(tmp_path / "other.log"):
        assert chosen(half) == "default"
        assert {chosen(WORKLOAD), chosen("dense:m=7,n=65,k=129")} <= {"nearest", "default"}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda config: config.knobs.update(warp_drive=9), "no knob 'warp_drive'"),
        (lambda config: config.knobs.update(vector="4; evil()"), "is not one of"),
        (lambda config: setattr(config, "schedule", "dense.retired"), "no schedule 'dense.retired'"),
    ],
)
def test_a_record_that_no_longer_builds_gives_way(tmp_path, configs, damage, cause):
    records = [record_of(WORKLOAD, configs[1], 2), record_of(WORKLOAD, configs[0], 1)]
    damage(records[1].config)
    write_log(tmp_path / "old.log", records)
    with autotune.apply_best(tmp_path / "old.log"), pytest.warns(AutotuneWarning, match=f"old.log:2: .*{cause}"):
        assert chosen() == configs[1].knobs


def test_knobs_in_quotes_or_capitals_still_apply(tmp_path, configs):
    record = record_of(WORKLOAD, configs[0])
    record.config.knobs = {name.upper(): f" {value}" for name, value in record.config.knobs.items()}
    write_log(tmp_path / "edited.log", [record])
    with autotune.apply_best(tmp_path / "edited.log"):
        assert chosen() == configs[0].knobs


def test_a_record_from_before_a_knob_existed_gets_its_first_option(tmp_path, configs):
    record = record_of(WORKLOAD, configs[0])
    del record.config.knobs["unroll"]
    write_log(tmp_path / "old.log", [record])
    with autotune.apply_best(tmp_path / "old.log"):
        assert chosen() == configs[0].knobs | {"unroll": 1}


def test_strict_and_missing_logs_raise(logs, tmp_path):
    with autotune.apply_best(logs[0], strict=True):
        assert chosen() != "default"
        with pytest.raises(autotune.NotTunedError, match="autotune tune dense:m=1,n=2,k=3"):
            ops.dense(normal(1, 3), normal(2, 3), target=CPU)
    with pytest.raises(autotune.LogError, match="does not exist"), autotune.apply_best(tmp_path / "nope.log"):
        pass


def test_one_warning_for_each_untuned_workload():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in range(100):
            ops.dense(normal(1 + call % 3, 4), normal(2, 4), target=CPU)
    assert [str(each.message).split("To tune it: ")[1] for each in caught] == [
        f"autotune tune dense:m={m},n=2,k=4 --target opencl:cpu" for m in (1, 2, 3)
    ]
    assert {each.filename for each in caught} == {__file__}


def test_the_command_in_a_warning_tunes_into_the_innermost_log_file(tmp_path):
    (outer := tmp_path / "outer.log").touch()
    (inner := tmp_path / "my own.log").touch()
    folder, refused = autotune.apply_best(tmp_path, strict=True), pytest.raises(autotune.NotTunedError)
    with autotune.apply_best(outer), autotune.apply_best(inner), folder, refused as error:
        ops.dense(normal(1, 4), normal(2, 4), target=CPU)
    assert str(error.value).endswith(f" --target opencl:cpu '--log={inner}'")


def test_many_shapes_are_summed_up_and_forgotten(monkeypatch):
    monkeypatch.setattr(Plan, "program", lambda plan: None)  # choosing is the point, not compiling
    monkeypatch.setattr(families, "executor_for", lambda device, program: SimpleNamespace(run=lambda *_: None))
    monkeypatch.setattr(products, "_calls", {})
    monkeypatch.setattr(products, "_forms", {})
    monkeypatch.setattr(repeats, "_MOST_CALLS", 64)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in range(1, 101):
            ops.dense(normal(1, 1), normal(n, 1), target=CPU)
        assert "100 untuned workloads" in str(caught[-1].message)
        for n in range(101, 1001):
            untuned.report(n, "is not tuned")
    assert len(caught) == 13
    assert "1000 untuned workloads" in str(caught[-1].message)
    assert len(products._calls) <= 64
