import json
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import H100, record_of, space_of

from autotune import AutotuneWarning, LogError, Task
from autotune.dispatch.records import from_logs
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry, LogWriter, read_logs, write_log
from autotune.spec import text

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
    saved = f"# tuned at night\r\n\r\n  {a}  \r\n{b}\r\n{c}"
    variants = [saved.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]
    variants.append(f"{a}\n".encode("utf-8-sig") + f"{b}\r\n".encode("utf-16") + f"{c}\n".encode("utf-8-sig"))
    variants.append(f"{a}{b}# the next file\n{c}".encode())
    variants.append(saved.replace(WORKLOAD, "Dense:k=64, n=64, m=64").encode())
    assert [seconds_in(tmp_path, variant) for variant in variants] == [[3, 1, 2]] * len(variants)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "edit",
    [
        str.upper,
        lambda line: line.replace('"ok"', '" OK"').replace('"cuda"', '"Cuda "').replace('"H100"', '" h100 "'),
        lambda line: line.replace('"confirmed"', '"Confirmed"').replace('"compute_units"', '" Compute_Units"'),
        lambda line: re.sub(r": (\d+)([,}])", r": \1.0\2", line),
        lambda line: re.sub(r"(: \[?)([\d.]+|true|false)", r'\1"\2"', line),
        lambda line: re.sub(r"\[(.*?)\]", r"\1", line) + ",",
        lambda line: line.replace('"time"', '"host": {"name": "a"}, "message": null, "time"'),
        lambda line: json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")),
    ],
)
def test_an_edited_log_gives_the_same_choice(tmp_path, edit):
    slice_of_card = replace(H100, compute_units=16)
    records = [record_of(WORKLOAD, A, 1), record_of(WORKLOAD, B, 2, confirmed=True)]
    write_log(path := tmp_path / "a.log", [*records, record_of(WORKLOAD, C, 1, confirmed=True, device=slice_of_card)])
    edited = "\n".join(map(edit, path.read_text().splitlines()))
    path.write_text(re.sub("(?<=: )(TRUE|FALSE)", lambda word: word[0].lower(), edited))
    LogWriter(path)
    index = LogIndex(read_logs([path]))
    assert from_logs(space_of(WORKLOAD, H100), (index,)).key == B.key
    assert [(e.record.seconds, e.record.config.key) for e in index.best()] == [(2, B.key), (1, C.key)]


def test_new_sizes_do_not_hide_another_spelling(tmp_path, lines):
    image = "conv2d:n=1,h={0},w={0},ci=4,co=4,kernel=3,stride=2,pad={1}"
    given = [image.format(8, "same"), image.format(9, "same"), image.format(9, 1), image.format("09", 1)]
    (tmp_path / "a.log").write_text("\n".join(lines[0].replace(WORKLOAD, each) for each in given))
    read = [entry.record.input.workload for entry in read_logs([tmp_path / "a.log"])]
    assert read == [image.format(8, "0x0x1x1"), *[image.format(9, 1)] * 3]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("tail", ["", "appended as plain text"])
def test_lines_keep_their_numbers(tmp_path, newline, encoding, tail):
    saved = newline.join(["one", "", "# two", "three", ""]) * 2000
    (tmp_path / "a.txt").write_bytes(saved.encode(encoding) + tail.encode())
    expected = [each for start in range(0, 8000, 4) for each in ((start + 1, "one"), (start + 4, "three"))]
    assert list(text.numbered_lines(tmp_path / "a.txt")) == expected + [(8001, tail)] * bool(tail)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda records: json.dumps(records, sort_keys=True),
        lambda records: json.dumps(records, indent=2),
        lambda records: json.dumps(records, indent="\t", sort_keys=True),
        lambda records: json.dumps(records).replace("}, {", "},\n{"),
        lambda records: "[\n" + ",\n".join(map(json.dumps, records)) + "\n]",
        lambda records: "[" + ", ".join(json.dumps(record, indent=2) for record in records) + "]",
        lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    ],
)
def test_an_array_or_pretty_printed_records_read_and_take_more(tmp_path, lines, save):
    (path := tmp_path / "a.json").write_text(save(list(map(json.loads, lines))))
    LogWriter(path).append(record_of(WORKLOAD, C, 4))
    assert [entry.record.seconds for entry in read_logs([path])] == [3, 1, 2, 4]


def test_a_bad_pretty_printed_record_is_named_by_its_first_line(tmp_path, lines):
    good, bad = (json.dumps(json.loads(line), indent=2) for line in (lines[0], lines[1].replace('"ok"', '"fine"')))
    with pytest.warns(AutotuneWarning) as caught:
        assert seconds_in(tmp_path, f"{{\n{lines[2]}\n{bad}\n{good}".encode()) == [2, 3]
    assert [re.search(r"log:(\d+): skipped", str(each.message))[1] for each in caught] == ["1", "3"]


def test_a_hole_that_a_crash_left_is_passed_over_and_an_endless_one_refused(tmp_path, lines):
    assert seconds_in(tmp_path, lines[0].encode() + b"\n" + bytes(2 * text.LONGEST_LINE) + lines[1].encode()) == [3, 1]
    with pytest.raises(LogError, match="longer than the limit"):
        list(read_logs(["/dev/zero"]))


def test_a_line_past_the_limit_is_refused(tmp_path, lines):
    assert seconds_in(tmp_path, lines[0].ljust(text.LONGEST_LINE).encode()) == [3]
    with pytest.raises(LogError, match=r"given.log:2: longer than the limit of 1048576"):
        seconds_in(tmp_path, f"{lines[0]}\n{'x' * (text.LONGEST_LINE + 1)}\n".encode())
    with pytest.raises(LogError, match="save this JSON array indented"):
        seconds_in(tmp_path, f"[{', '.join(lines * 2000)}]".encode())


def test_deep_nesting_is_skipped(tmp_path, lines):
    deep = lines[1].replace("{", '{"more": ' + "[" * 100_000 + "]" * 100_000 + ",", 1)
    with pytest.warns(AutotuneWarning, match="given.log:1: skipped: nested too deep"):
        assert seconds_in(tmp_path, f"{deep}\n{lines[0]}".encode()) == [3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record["config"].pop("knobs"), "knobs"),
        (lambda record: record["config"].update(knobs={}), "knobs"),
        (lambda record: record.update(version=2, input=[]), "version 2 needs a later release"),
        (lambda record: record["result"].update(seconds=[]), "needs its seconds"),
        (lambda record: record["result"].update(seconds=[-1]), "seconds"),
        (lambda record: record["result"].update(seconds=["inf"]), "seconds"),
        (lambda record: record["result"].update(status="fine"), "status"),
        (lambda record: record["result"].update(Status="timeout"), "`status` is given twice"),
        (lambda record: record["input"]["target"].update(kind="metal"), "kind"),
        (lambda record: record.update(version=2), "version 2 needs a later release"),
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
