"""Whatever tuning_logs/ holds must still build. Nothing here depends on which records those are."""

import tomllib
from pathlib import Path

import pyopencl
import pytest
from helpers import CPU, device_of

from autotune import Task
from autotune.cli.sources import read_tasks
from autotune.dispatch.choice import choose
from autotune.logs.files import read_logs
from autotune.logs.hub import hub_file
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.space import Space

FOLDER = Path(__file__).parents[1] / "tuning_logs"
FILES = sorted(FOLDER.glob("*.jsonl"))
pytestmark = pytest.mark.filterwarnings("error::autotune.AutotuneWarning")


def candidate_of(record, device):
    return Space(Task.parse(record.input.workload), device).restore(record.config.schedule, record.config.knobs)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_record_is_dispatched_and_generates_its_kernels(path, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED_LOGS")
    records = [entry.record for entry in read_logs([path])]
    assert len({record.input.workload for record in records}) == len(records) > 0
    device = device_of(records[0].input.target)
    for record in records:
        assert record.is_ok
        assert hub_file(FOLDER, record.input.target) == path
        choice, candidate = choose(Task.parse(record.input.workload), device, device.kind)
        assert (choice.origin, choice.schedule) == ("shipped", record.config.schedule)
        assert choice.knobs.items() >= record.config.knobs.items()
        assert candidate.plan.program().run


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_record_compiles(path):
    """Machine code for hundreds of CUDA kernels takes minutes, so it is made for the first of each core.

    Of the others, every fourth goes through the compiler's front end.
    """
    records, cores = [entry.record for entry in read_logs([path])], set()
    device = device_of(records[0].input.target)
    for position, record in enumerate(records):
        if (core := record.config.schedule.partition(".")[2]) in cores and position % 4:
            continue
        for launch in candidate_of(record, device).plan.program().run:
            if device.kind == "cuda":
                options = ["-fdevice-syntax-only"] if core in cores else []
                nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
                assert "error" not in nvrtc.compile_with_log(launch.source, device.architecture, *options)[1]
            else:
                assert launch.name in built_by_opencl(launch.source).kernel_names
        cores.add(core)


def built_by_opencl(source):
    without_ptx = "#define asm\n#define volatile(...)\n" + source
    return pyopencl.Program(open_device(resolve(CPU)).context, without_ptx).build()


def test_the_jobs_file_names_every_suite(monkeypatch):
    monkeypatch.chdir(FOLDER)
    sources = {source for job in tomllib.loads(Path("jobs.toml").read_text())["job"] for source in job["sources"]}
    suites = {str(path) for path in Path("../benchmarks/workloads").glob("*.txt")}
    # One is for a single core, and one for what runs untuned.
    assert {Path(each).stem for each in suites - sources} == {"mma", "other-copies"}
    assert len(read_tasks(sources)) > 100
