"""Servers and Dask workers that die, freeze, join and differ. They are real processes; most devices are simulated."""

import asyncio
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from helpers import CPU, cpu_info
from remote_helpers import NO_DASHBOARD, WORKLOAD, Processes, assert_whole, ready, wait_for_stall

import autotune
from autotune.cli import main
from autotune.logs.files import read_logs
from autotune.measure.cluster.results import fetched
from autotune.spec.errors import AutotuneError

TRIALS = 24
LOG = "autotune.log"

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


@pytest.fixture
def processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_TOKEN", "a token for tests")
    with Processes() as started:
        yield started


def tune(*where, trials=TRIALS):
    return main(["tune", WORKLOAD, "--trials", str(trials), "--tuner", "random", *map(str, where)])


def start_tuning(*where):
    threads = ThreadPoolExecutor(1)
    status = threads.submit(tune, *where)
    threads.shutdown(wait=False)
    return status


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_servers_batch_moves_to_another(processes, capsys, fault):
    doomed, other = processes.simulated_server("--stall-after", 3), processes.simulated_server()
    status = start_tuning("--rpc", doomed.address, "--rpc", other.address, "--device-wait", 4)
    wait_for_stall(doomed)
    doomed.send_signal(fault)
    assert status.result() == 0
    assert_whole(LOG, TRIALS)


def test_a_restarted_server_gets_the_batch_again(processes):
    server = processes.simulated_server("--stall-after", 5)
    status = start_tuning("--rpc", server.address)
    wait_for_stall(server)
    server.kill()
    server.wait()
    processes.simulated_server("--short-after", 2, port=server.address.rpartition(":")[2])  # which is no record
    assert status.result() == 0
    assert_whole(LOG, TRIALS)


def test_a_server_that_returns_with_another_model_is_not_used(processes, capsys):
    server = processes.simulated_server("--stall-after", 5)
    status = start_tuning("--rpc", server.address, "--device-wait", 3)
    wait_for_stall(server)
    server.kill()
    server.wait()
    processes.simulated_server("--name", "Simulated B", port=server.address.rpartition(":")[2])
    assert status.result() == 1
    assert {entry.record.input.target.device for entry in read_logs([LOG])} == {"Simulated A"}


def assert_no_device_is_left(status, capsys, trials):
    assert status.result() == 1
    assert capsys.readouterr().err.splitlines()[-1].lstrip().startswith("error: no device is left")
    records = [entry.record for entry in read_logs([LOG])]
    assert 0 < len(records) <= trials
    assert all(record.is_ok for record in records)


def test_with_no_server_left_the_run_ends_and_resumes(processes, capsys):
    server = processes.simulated_server("--stall-after", 5)
    status = start_tuning("--rpc", server.address, "--device-wait", 1)
    wait_for_stall(server)
    server.kill()
    assert_no_device_is_left(status, capsys, 5)
    assert tune("--rpc", processes.simulated_server().address) == 0
    assert_whole(LOG, TRIALS)


def test_servers_of_two_models_are_never_mixed(processes):
    servers = [processes.simulated_server("--name", name).address for name in ("Simulated A", "Simulated B")]
    with pytest.raises(AutotuneError, match=r"--device: Simulated A .*; Simulated B"):
        autotune.tune(WORKLOAD, rpc=servers)
    with pytest.warns(autotune.AutotuneWarning, match="another device model, Simulated A"):
        autotune.tune(WORKLOAD, trials=TRIALS, tuner="random", rpc=servers, device="simulated b")
    assert_whole(LOG, TRIALS, "Simulated B")


def test_dask_workers_die_and_join_and_another_model_is_left_alone(processes, capsys):
    scheduler = processes.scheduler()
    doomed = processes.simulated_worker(scheduler, "--stall-after", 3)
    foreign = processes.simulated_worker(scheduler, "--name", "Simulated B", "--stall-after", 0)  # would hang the run
    ready(doomed), ready(foreign)
    assert tune("--cluster", scheduler.address) == 2
    assert "pick one with --device" in capsys.readouterr().err
    waits = pytest.raises(autotune.AutotuneWarning, match=r"waiting up to 60 s for a device: .* it has Simulated A")
    with waits, warnings.catch_warnings(action="error", category=autotune.AutotuneWarning):
        autotune.tune(WORKLOAD, cluster=scheduler.address, device="Simulated C")

    status = start_tuning("--cluster", scheduler.address, "--device", "Simulated A")
    wait_for_stall(doomed)
    doomed.kill()  # the last of its model, with the only copy of the inputs
    second = ready(processes.simulated_worker(scheduler, "--stall-after", 3))
    wait_for_stall(second)
    ready(processes.simulated_worker(scheduler))
    second.kill()  # with another to take over
    assert status.result() == 0
    assert_whole(LOG, TRIALS)


@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_with_no_dask_worker_left_the_run_ends_and_resumes(processes, capsys, lost):
    scheduler = processes.scheduler()
    worker = ready(processes.simulated_worker(scheduler, "--stall-after", 5))
    status = start_tuning("--cluster", scheduler.address, "--device-wait", 4)
    wait_for_stall(worker)
    (worker if lost == "worker" else scheduler).kill()
    assert_no_device_is_left(status, capsys, 5)
    assert tune("--rpc", processes.simulated_server().address) == 0
    assert_whole(LOG, TRIALS)


def test_the_only_dask_worker_is_killed_and_replaced(processes, monkeypatch):
    monkeypatch.setattr("autotune.measure.cluster.fleet.SILENCE_SECONDS", 4)  # for a result that died with it
    scheduler = processes.scheduler()
    worker = ready(processes.simulated_worker(scheduler, "--stall-after", 3))
    status = start_tuning("--cluster", scheduler.address, "--time-budget", 40)
    wait_for_stall(worker)
    worker.kill()
    processes.simulated_worker(scheduler, "--short-after", 2)  # as a nanny would; its shortage is no record
    assert status.result() == 0
    assert_whole(LOG, TRIALS)


def test_a_fetch_that_times_out_cancels_no_request_of_dasks():
    async def gather(*_, **__):
        await asyncio.sleep(0.05)
        ended.set()

    def sync(function, callback_timeout):
        return loop.run_until_complete(asyncio.wait_for(function(), callback_timeout))

    with closing(asyncio.new_event_loop()) as loop:
        ended = asyncio.Event()
        with pytest.raises(TimeoutError):
            fetched(SimpleNamespace(gather=gather, sync=sync), None, 0.001)
        assert loop.run_until_complete(asyncio.wait_for(ended.wait(), 5))


def test_a_plain_dask_worker_measures_on_its_real_device(processes):
    scheduler = processes.scheduler()
    options = ["--nthreads", 2, "--no-nanny", *NO_DASHBOARD]
    processes.start("-m", "distributed.cli.dask_worker", scheduler.address, *options, AUTOTUNE_TARGET=CPU)
    assert tune("--cluster", scheduler.address, trials=2) == 0
    assert_whole(LOG, 2, cpu_info().name)
    with autotune.apply_best(LOG, strict=True):
        assert autotune.explain(WORKLOAD, CPU).origin == "log"


def test_a_local_cluster_from_a_script_with_no_main_guard(processes, tmp_path):
    call = f"autotune.tune({WORKLOAD!r}, {CPU!r}, 2, tuner='random', cluster='local')"
    (tmp_path / "script.py").write_text(f"import autotune\nprint({call}[0].trials)")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr
    assert "Traceback" not in done.stderr
    assert_whole(LOG, 2, cpu_info().name)
