"""`best -o`, and what a killed or concurrent process may leave behind."""

import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import AutotuneWarning, LogError
from autotune.cli import main
from autotune.logs import compact as compaction
from autotune.logs.best import LogIndex, ranked
from autotune.logs.compact import best_records, compact
from autotune.logs.files import Entry, LogWriter, read_logs, write_log
from autotune.logs.lines import line_of
from autotune.logs.record import Config, Input, Record, Result, Target


def record(m=1, units=132, tile=8, status="ok", seconds=1.0, confirmed=False, when=0.0, is_reversed=False, round=None):
    knobs = dict([("tile", tile), ("vector", 4)][:: -1 if is_reversed else 1])
    result = Result(status, [seconds] if status == "ok" else [], when, confirmed)
    result.round = round or result.round
    return Record(1, Input(f"dense:m={m},n=8,k=8", Target("cuda", "H100", units)), Config("dense.simt", knobs), result)


def records_in(path):
    with warnings.catch_warnings(action="error"):
        return [entry.record for entry in read_logs([path])]


EVENTS = st.builds(
    record,
    m=st.integers(1, 2),
    units=st.sampled_from((16, 132)),
    tile=st.sampled_from((-2, -1, 8)),
    status=st.sampled_from(("ok", "ok", "ok", "wrong_result", "timeout")),
    seconds=st.sampled_from((1.0, 2.0, 3.0)),
    confirmed=st.booleans(),
    when=st.sampled_from((0.0, 1.0, 2.0, 3.0, 9.0)),
    round=st.sampled_from((None, None, 1, 2)),
    is_reversed=st.booleans(),
)


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(st.lists(EVENTS, max_size=40))
def test_it_keeps_the_rules_of_the_best_record(history):
    def ranks(records):
        return sorted(
            (r.input.workload, r.input.target.model, r.result.confirmed, r.seconds, r.result.time) for r in records
        )

    entries = [Entry(each, Path(), 0) for each in history]
    with best_records(entries) as found:
        assert ranks(found) == ranks(entry.record for entry in LogIndex(entries).best())


def finals(when, times, round=None):
    pairs = enumerate(times.items())
    return [record(tile=t, seconds=s, confirmed=True, when=when + n / 1000, round=round) for n, (t, s) in pairs]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (finals(10, {1: 1.0, 2: 1.1}, round=1), finals(20, {3: 1.9, 1: 2.0}, round=2)),
        (finals(10, {1: 1.0, 2: 1.1}, round=1), finals(10.0005, {3: 1.9, 4: 2.0}, round=2)),
        (finals(10, {1: 1.0, 2: 1.1}), finals(20, {3: 1.9, 1: 2.0})),
        (finals(10, {1: 1.0, 2: 1.1}), finals(10.1, {3: 1.9, 1: 2.0})),
        (finals(10, {1: 1.0, 2: 1.1}), [record(tile=3, when=10.1), *finals(10.2, {3: 1.9, 4: 2.0})]),
        (finals(10, {1: 1.0, 2: 1.1}), [*finals(20, {3: 1.9, 1: 2.0}), *finals(30, {3: 5.0}), *finals(40, {1: 0.5})]),
    ],
    ids=["marked", "two tuners", "older records", "a repeat", "a trial between", "timed alone"],
)
def test_the_winner_of_the_latest_comparison_stands(tmp_path, earlier, later):
    def best(*logs):
        return ranked(read_logs([tmp_path / log for log in logs]))[0].record.config.knobs["tile"]

    for name, records in {"a": earlier, "b": later, "both": later + earlier}.items():
        write_log(tmp_path / name, records)
        compact([tmp_path / name], tmp_path / f"{name}.best")
    assert best("both") == best("both", "both") == best("both.best") == best("b.best", "a") == 3
    assert best("b.best", "a.best") == 3


def test_late_revocations_uncover_a_record_that_has_left_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_KEPT_IN_MEMORY", 1000)
    trials = [record(m=2), *(record(tile=tile, seconds=1000.0 - tile) for tile in range(900))]
    write_log(tmp_path / "b.log", trials)
    write_log(tmp_path / "a.log", [record(tile=tile, status="wrong_result", when=1.0) for tile in range(501, 900)])
    assert compact([tmp_path], tmp_path / "best.out") == 2
    assert records_in(tmp_path / "best.out") == [trials[501], trials[0]]


def test_a_tuner_that_appends_during_compaction_loses_nothing(tmp_path, monkeypatch):
    write_log(log := tmp_path / "a.log", [record(seconds=2.0), record(tile=16)])
    log.chmod(0o640)
    tuner = threading.Thread(target=LogWriter(log).append, args=[record(m=2)])

    def write_after_a_trial_ends(path, records):
        tuner.start()
        tuner.join(0.2)
        return write_log(path, records)

    monkeypatch.setattr(compaction, "write_log", write_after_a_trial_ends)
    compact([log], log)
    tuner.join()
    assert records_in(log) == [record(tile=16), record(m=2)]
    assert log.stat().st_mode & 0o777 == 0o640


def test_unreadable_input_does_not_empty_the_output(tmp_path):
    write_log(tmp_path / "best.log", [record()])
    (tmp_path / "layers.txt").write_text("dense:m=1,n=2,k=3")
    with pytest.warns(AutotuneWarning), pytest.raises(LogError, match="no record could be read"):
        compact([tmp_path / "layers.txt"], tmp_path / "best.log")
    assert records_in(tmp_path / "best.log") == [record()]


@pytest.mark.parametrize("name", ["notes.log", "notes.jsonl", "kernel.h"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# tuned on Monday\n\n# try a larger batch\n", "no record can be read"),
        ('{"version": 99, "input": {"workload": "of a later release"}}\n', "no record can be read"),
        ("tuned on Monday\n", "other than a tuning log"),
        (f"{line_of(record()).decode()}tuned on Monday\n", ":2: this is no record"),
    ],
    ids=["comments", "unreadable", "text", "text after a record"],
)
def test_an_output_that_is_no_log_is_left_as_it_is(tmp_path, capsys, name, text, cause):
    write_log(log := tmp_path / "a.log", [record()])
    (output := tmp_path / name).write_text(text)
    for source in (log, output):
        assert main(["best", str(source), "-o", str(output)]) == 2
        assert cause in capsys.readouterr().err
        assert output.read_text() == text


@pytest.mark.parametrize("text", [b"", b"# Monday\n" + line_of(record(m=2))], ids=["empty", "log"])
def test_an_empty_output_or_a_log_is_replaced(tmp_path, text):
    write_log(tmp_path / "a.log", [record()])
    (tmp_path / "best.log").write_bytes(text)
    assert compact([tmp_path / "a.log"], tmp_path / "best.log") == 1
    assert records_in(tmp_path / "best.log") == [record()]


def test_an_output_that_is_no_file_is_refused(tmp_path):
    write_log(tmp_path / "a.log", [record()])
    os.mkfifo(tmp_path / "pipe")
    for output in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(LogError, match="not a plain file"):
            compact([tmp_path / "a.log"], output)


def wait_for(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.001)


def test_killing_best_leaves_the_log_whole_or_wholly_compacted(tmp_path):
    rng, log = random.Random(0), tmp_path / "a.log"
    best = [record(m=m) for m in range(1, 4000)]
    trials = [*(record(m=m, tile=16, seconds=2.0) for m in range(1, 4000)), *best]
    for delay in (0, *(rng.uniform(0, 0.08) for _ in range(2))):
        write_log(log, trials)
        with subprocess.Popen([sys.executable, "-m", "autotune", "best", log, "-o", log]) as process:
            wait_for((tmp_path / f".a.log.{process.pid}.tmp").exists, process)
            time.sleep(delay)
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        assert records_in(tmp_path) in (trials, best)  # the folder: a draft that is left behind is no log
    assert main(["best", str(log), "-o", str(log)]) == 0
    assert records_in(log) == best


# A real search on recorded times, so that it writes its log many times a second. It reports each finished record.
TUNER = """if True:
    import sys
    from pathlib import Path
    from autotune.logs.files import LogWriter
    from replay import RecordedSpace, ReplayMeasurer, ReplaySession
    from autotune.search.options import Options

    class Reporting(LogWriter):
        def append(self, record):
            super().append(record)
            print(record.result.time, record.seconds, flush=True)

    recorded = RecordedSpace.load(Path(sys.argv[1]))
    options = Options(2000, tuner="random", schedules=[recorded.schedule], knobs=recorded.allowed)
    ReplaySession(ReplayMeasurer(recorded), Reporting(sys.argv[2]), options).run({recorded.space.task: 1})"""


@pytest.mark.filterwarnings("ignore:.*not a whole JSON record")
def test_killing_a_tuner_loses_no_finished_record(tmp_path):
    rng, log, finished = random.Random(0), tmp_path / "a.log", set()
    space = Path(__file__).parents[1] / "benchmarks/spaces/h100-dense.json.gz"
    for _ in range(3):
        command = [sys.executable, "-c", TUNER, space, log]
        with subprocess.Popen(command, cwd=space.parents[1], stdout=subprocess.PIPE, text=True) as tuner:
            reported = tuner.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            tuner.kill()
            finished |= {line for line in [reported, *tuner.stdout] if line.endswith("\n")}
        assert tuner.returncode == -signal.SIGKILL
        records = [entry.record for entry in read_logs([log])]
        assert finished <= {f"{each.result.time} {each.seconds}\n" for each in records}
        assert len({each.config.key for each in records}) == len(records)  # it resumed
    assert len(finished) >= 3


def test_a_full_disk_harms_no_earlier_record(tmp_path):
    write_log(log := tmp_path / "a.log", [record(m=1), record(m=2)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 50, limits[1]))
    try:
        with pytest.raises(LogError, match="cannot write"):
            write_log(log, [record(m=m) for m in (3, 4, 5)])
        with pytest.raises(LogError, match="cannot write"):
            LogWriter(log).append(record(m=3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    LogWriter(log).append(record(m=4))
    with pytest.warns(AutotuneWarning, match="a.log:3: skipped"):
        assert [entry.record for entry in read_logs([log])] == [record(m=m) for m in (1, 2, 4)]
    assert list(tmp_path.iterdir()) == [log]
