"""Server, scheduler and worker processes on loopback, for the tests and the benchmark of remote measuring."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autotune.logs.files import read_logs

SIMULATED = Path(__file__).with_name("simulated_device.py")
WORKLOAD = "dense:m=64,n=64,k=64"
NO_DASHBOARD = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Processes:
    """Kills what it started when its block ends."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="autotune-remote-", ignore_cleanup_errors=True)
        self._started = []
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.communicate()
        self._folder.cleanup()

    def start(self, *arguments, **environment):
        errors = Path(self._folder.name, f"{len(self._started)}.stderr")
        with errors.open("w") as stderr:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                env=os.environ | {"DASK_TEMPORARY_DIRECTORY": self._folder.name} | environment,
            )
        process.errors = errors
        self._started.append(process)
        return process

    def server(self, *options, **environment):
        return ready(self.start("-m", "autotune", "serve", "--port", 0, *options, **environment))

    def simulated_server(self, *options, port=0):
        return ready(self.start(SIMULATED, "server", port, *options))

    def scheduler(self):
        path = Path(self._folder.name, f"{len(self._started)}.json")
        process = self.start(
            "-m", "distributed.cli.dask_scheduler", "--port", 0, "--scheduler-file", path, *NO_DASHBOARD
        )
        while not (path.exists() and path.read_text().strip().endswith("\n}")):
            assert process.poll() is None, process.errors.read_text()
            time.sleep(0.05)
        process.address = json.loads(path.read_text())["address"]
        return process

    def simulated_worker(self, scheduler, *options):
        """Not yet `ready`, so that several can start at once."""
        return self.start(SIMULATED, "worker", scheduler.address, *options)


def ready(process):
    line = process.stdout.readline()
    assert line, process.errors.read_text()
    process.address = line.split()[-1]
    return process


def wait_for_stall(process):
    assert process.stdout.readline() == "stalled\n"


def assert_whole(log, trials, device="Simulated A"):
    """No record is lost, doubled, or a failure, and the finals took place."""
    records = [entry.record for entry in read_logs([log])]
    configs = [record.config.key for record in records if not record.result.confirmed]
    assert len(configs) == len(set(configs)) == trials
    assert {(record.result.status, record.input.target.device) for record in records} == {("ok", device)}
    assert records[-1].result.confirmed
