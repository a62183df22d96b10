import json
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import H100, record_of, space_of

from autotune import AutotuneWarning, LogError, Task
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry, LogWriter, read_logs, write_log

WORKLOAD = "dense:m=64,n=64,k=64"
A, B, C = space_of(WORKLOAD, H100).suggestions[:3]


@pytest.fixture
def lines(tmp_path):
    write_log(
        tmp_path / "clean.log", [record_of(WORKLOAD, each, seconds) for each, seconds in ((A, 3), (B, 1), (C, 2))]
    )
    return (tmp_path / "clean.log").read_text().splitlines()


def seconds_in(tmp_path, content):
    (tmp_path / "given.log").write_bytes(content)
    return [entry.record.seconds for entry in read_logs([tmp_path / "given.log"])]


def test_the_format(lines):
    record = json.loads(lines[0])
    assert record["version"] == 1
    assert record["input"] == {"workload": WORKLOAD, "target": {"kind": "cuda", "device": "H100", "compute_units": 132}}
    assert record["config"] == {"schedule": A.schedule.name, "knobs": A.knobs}
    assert record["result"] | {"time": 0} == {"status": "ok", "seconds": [3], "time": 0, "confirmed": False}
    assert record["autotune_version"]


@pytest.mark.filterwarnings("error")
def test_files_as_people_save_and_join_them(tmp_path, lines):
    a, b, c = lines
    text = f"# tuned at night\r\n\r\n  {a}  \r\n{b}\r\n{c}"
    variants = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]
    variants.append(f"{a}\n".encode("utf-8-sig") + f"{b}\r\n".encode("utf-16") + f"{c}\n".encode("utf-8-sig"))
    variants.append(f"{a}{b}# the next file\n{c}".encode())
    variants.append(text.replace(WORKLOAD, "Dense:k=64, n=64, m=64").encode())
    assert [seconds_in(tmp_path, variant) for variant in variants] == [[3, 1, 2]] * len(variants)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record["config"].pop("knobs"), "knobs"),
        (lambda record: record["config"].update(knobs={}), "knobs"),
        (lambda record: record.update(version=2, input=[]), "version 2 needs a later release"),
        (lambda record: record["result"].update(seconds=[]), "needs its seconds"),
        (lambda record: record["result"].update(seconds=[-1]), "seconds"),
        (lambda record: record["input"].update(workload="__import__('os')"), "unknown operator"),
    ],
)
def test_a_bad_record_is_named_and_the_rest_is_used(tmp_path, lines, change, cause):
    record = json.loads(lines[1])
    change(record)
    with pytest.warns(AutotuneWarning, match=rf"given.log:2: skipped: .*{cause}"):
        assert seconds_in(tmp_path, "\n".join([lines[0], json.dumps(record), lines[2]]).encode()) == [3, 2]


def test_appending_after_a_cut_line_harms_no_other(tmp_path, lines):
    path = tmp_path / "cut.log"
    path.write_text(f"{lines[0]}\n{lines[1][:50]}")
    LogWriter(path).append(record_of(WORKLOAD, C, 2))
    with pytest.warns(AutotuneWarning, match="cut.log:2: skipped: not a whole JSON record"):
        assert [entry.record.seconds for entry in read_logs([path])] == [3, 2]


def test_appending_to_a_log_saved_as_utf16(tmp_path, lines):
    path = tmp_path / "wide.log"
    path.write_bytes(f"{lines[0]}\r\n".encode("utf-16"))
    LogWriter(path).append(record_of(WORKLOAD, C, 2))
    assert [entry.record.seconds for entry in read_logs([path])] == [3, 2]


def test_two_writers_leave_every_line_whole(tmp_path, lines):
    script = """if True:
        import sys
        from autotune.logs.files import LogWriter, read_logs
        record, writer = next(read_logs([sys.argv[1]])).record, LogWriter(sys.argv[2])
        record.result.message = "x" * 20000
        for _ in range(200):
            writer.append(record)"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "clean.log", tmp_path / "both.log"])
        for _ in range(2)
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    with warnings.catch_warnings(action="error"):
        assert len(list(read_logs([tmp_path / "both.log"]))) == 400


def test_a_missing_log_is_an_error(tmp_path):
    with pytest.raises(LogError, match="does not exist"):
        list(read_logs([tmp_path / "missing.log"]))


def test_a_file_that_is_no_log_is_not_appended_to(tmp_path):
    (tmp_path / "layers.txt").write_text(WORKLOAD)
    with pytest.raises(LogError, match="other than a tuning log"):
        LogWriter(tmp_path / "layers.txt")
    with pytest.raises(LogError, match="cannot write"):
        LogWriter(tmp_path)


@pytest.mark.parametrize(
    ("history", "winner"),
    [
        ([(A, 2), (B, 1)], B),
        ([(A, 1), (B, 2, "ok", True)], B),
        ([(A, 1, "ok", True), (B, 2, "ok", True), (A, 3, "ok", True)], B),
        ([(A, 1, "ok", True), (B, 2), (A, 0, "wrong_result")], B),
        ([(A, 1), (B, 2), (A, 0, "timeout", True)], B),
        ([(A, 0, "wrong_result"), (B, 2), (A, 1)], A),
    ],
)
def test_the_best_record(history, winner):
    entries = [Entry(record_of(WORKLOAD, *event, time=number), Path(), 0) for number, event in enumerate(history, 1)]
    assert ranked(entries)[0].record.config.knobs == ranked(reversed(entries))[0].record.config.knobs == winner.knobs


def test_a_slice_of_a_card_is_another_device():
    index = LogIndex([Entry(record_of(WORKLOAD, A), Path(), 1)])
    assert len(index.entries(Task.parse(WORKLOAD), H100)) == 1
    assert index.entries(Task.parse(WORKLOAD), replace(H100, compute_units=16)) == []
