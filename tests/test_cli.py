"""The commands and whole runs, on the CPU device."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CPU, H100, record_of, space_of

from autotune.cli import main
from autotune.cli.output import cell, print_rows
from autotune.logs.files import LogWriter, read_logs, write_log

DENSE = "dense:m=16,n=32,k=24,bias=true"
COMMAND = [sys.executable, "-m", "autotune"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def test_tune_best_bench_and_apply_in_a_new_process(cli):
    Path("layers.txt").write_text(f"# one layer\n{DENSE}\n")
    status, out, err = cli("tune", "layers.txt", "--trials", 4, "--target", CPU)
    assert status == 0
    assert all(word in out for word in ("GFLOP/s", "over default", DENSE))
    assert all(word in err for word in ("Tuning on opencl:", "best "))
    [tuned] = json.loads(cli("tune", DENSE, "--trials", 4, "--target", CPU, "--json")[1])
    assert tuned["trials"] == 4
    assert tuned["gain"] >= 1

    assert cli("best", "autotune.log", "-o", "compact.log")[0] == 0
    [best] = json.loads(cli("best", "compact.log", "--json")[1])
    assert (best["knobs"], best["confirmed"]) == (tuned["knobs"], True)
    script = "import autotune\nwith autotune.apply_best('compact.log', strict=True):"
    script += f"print(autotune.explain({DENSE!r}, {CPU!r}).knobs)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(tuned["knobs"])

    [row] = json.loads(cli("bench", DENSE, "--target", CPU, "--json")[1])
    assert row["peer"] in ("numpy", "onnxruntime")
    assert row["ratio"] == row["peer_seconds"] / row["tuned"]


def test_tasks(cli):
    assert cli("tasks", "Dense:k=1,n=2,m=3", "dense:m=3,n=2,k=1", DENSE)[:2] == (0, f"dense:m=3,n=2,k=1\n{DENSE}\n")


def test_devices(cli):
    rows = json.loads(cli("devices", "--json")[1])
    assert {row["target"].partition(":")[0] for row in rows} == {"cuda", "opencl"}
    assert all(row["device"] or row["note"] for row in rows)
    table = cli("devices")[1]
    assert "the default" in table and " \n" not in table


def test_help_cuts_no_summary_short(cli):
    assert "..." not in cli("--help")[1].partition("Commands:")[2]


@pytest.mark.parametrize("command", ["tune", "best"])
def test_usage_has_no_second_ellipsis(cli, command):
    assert cli(command, "--help")[1].splitlines()[0].count("...") <= 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tasks", "dense:m=1,n=1,k=1,bais=true"], "did you mean 'bias'"),
        (["tasks", "bad.txt"], "bad.txt:2: "),
        (["tasks", "missing.txt"], "No such file"),
        (["tasks", "."], "directory"),
        (["tasks", "my_ops.py"], "give it with --import"),
        (["tasks", "my_op:n=4"], "as by --import"),
        (["tasks", "model.PT"], "must be an .onnx file"),
        (["tasks", "my.log"], "given as --log"),
        (["tune"], "Missing argument"),
        (["tune", DENSE, "--trails", "3"], "--trials"),
        (["tune", DENSE, "--trials", "0"], "at least 1"),
        (["tune", DENSE, "--time-budget", "soon"], "such as 90s"),
        (["tune", DENSE, "--tuner", "xbg"], "did you mean 'xgb'"),
        (["tune", DENSE, "--schedule", "dense.smit"], "did you mean 'dense.simt'"),
        (["tune", DENSE, "--target", "opencl:99"], "no such device"),
        (["tune", DENSE, "--log", "bad.txt"], "other than a tuning log"),
        (["best", "missing.log"], "does not exist"),
        (["bench", DENSE, "--log", "missing.log"], "does not exist"),
        (["retune"], "No such command"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, arguments, cause):
    Path("bad.txt").write_text(f"{DENSE}\ndense:m=1\n")
    Path("my.log").write_text('{"version": 1}\n')
    status, out, err = cli(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_a_downloaded_folder_is_answered_with_its_model(cli):
    Path("minilm/onnx").mkdir(parents=True)
    Path("minilm/onnx/model.onnx").touch()
    assert "such as minilm/onnx/model.onnx" in cli("tasks", "minilm")[2]


def test_a_long_workload_widens_no_other_row(capsys):
    rows = [{"workload": "a" * 300, "at": "m=1"}, {"workload": "b", "at": "m=2"}]
    print_rows(rows, {name: cell(name) for name in rows[0]}, as_json=False)
    assert capsys.readouterr().out.splitlines()[::2] == ["at   workload", "m=2  b"]


def test_compacting_a_log_in_place_never_loses_unread_lines(cli):
    Path("mixed.log").write_text('{"version": 7}\n')
    assert cli("best", "mixed.log", "-o", "mixed.log")[0] == 2
    assert Path("mixed.log").read_text() == '{"version": 7}\n'


def write_record(path, device=H100):
    write_log(path, [record_of(DENSE, space_of(DENSE, H100).suggestions[0], device=device)])
    return Path(path).read_text()


BEST, REPORT = ["best", "a.log", "-o"], ["report", "a.log", "-o"]
EXPORT = ["export", DENSE, "--target", CPU, "-o", ".", "--name", "package"]
PACKAGE = '{"name": "site", "version": "1.0.0"}\n'


@pytest.mark.parametrize(
    ("arguments", "name", "text"),
    [
        ([*BEST, "package.json"], "package.json", PACKAGE),
        ([*BEST, "package.json"], "package.json", '{\n  "name": "site"\n}\n'),
        ([*BEST, "lock.json"], "lock.json", '{"version": 1, "packages": []}'),
        ([*BEST, "sizes.h"], "sizes.h", "#pragma once\n#define TILE 8\n"),
        ([*BEST, "notes.log"], "notes.log", "RECORD\nThat was the best one on Monday.\n"),
        (["tune", DENSE, "--target", CPU, "--log", "package.json"], "package.json", PACKAGE),
        ([*REPORT, "index.html"], "index.html", "<title>My site</title>"),
        (EXPORT, "package.json", PACKAGE),
    ],
)
def test_no_command_writes_to_a_file_of_another_kind(cli, arguments, name, text):
    Path(name).write_text(text := text.replace("RECORD", write_record("a.log")))
    status, _, err = cli(*arguments)
    assert (status, Path(name).read_text(), sorted(os.listdir())) == (2, text, sorted(["a.log", name]))
    assert err.splitlines()[-1].startswith(f"error: {name}")


@pytest.mark.parametrize("arguments", [[*BEST, "best.out"], [*REPORT, "a.html"], EXPORT])
def test_a_command_replaces_its_own_files(cli, arguments):
    write_record("a.log")
    assert [cli(*arguments)[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("cut", [1, 14, 60])
def test_a_log_of_one_cut_record_takes_more_and_can_then_be_replaced(cli, cut):
    Path("b.log").write_text((record := write_record("a.log"))[:cut])
    assert (cli(*BEST, "b.log")[0], Path("b.log").read_text()) == (2, record[:cut])
    LogWriter("b.log").append(next(read_logs(["a.log"])).record)
    assert (cli(*BEST, "b.log")[0], Path("b.log").read_text()) == (0, record)


@pytest.mark.parametrize(
    "arguments",
    [["best", "a.log"], ["tasks", "a.txt"], ["export", DENSE, "--log", "a.log", "--device", "H100", "-o", "out"]],
)
def test_escape_codes_in_a_file_are_spelled_out(cli, arguments):
    codes = "\x1b[2J\x07\x08\x9b\u202e"
    record = write_record("a.log", replace(H100, name=f"H100{codes}\r"))
    Path("a.log").write_text(record + record.replace("bias=true", json.dumps(f"bias={codes}")[1:-1]))
    Path("a.txt").write_text(f"dense:m={codes}", "utf-8")
    shown = "".join(cli(*arguments)[1:])
    assert shown.replace("\n", "").isprintable()
    assert r"\x1b[2" in shown


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
@pytest.mark.parametrize("buffering", [0, 1, 1 << 16])
@pytest.mark.parametrize("arguments", [["tasks", DENSE], ["--help"]])
def test_stdout_is_full_or_closed(cli, arguments, buffering):
    def opened(file):  # unbuffered as under `python -u`
        return open(file, "w", buffering) if buffering else io.TextIOWrapper(io.FileIO(file, "w"), write_through=True)

    with opened("/dev/full") as full, redirect_stdout(full):
        assert cli(*arguments) == (2, "", "error: cannot write to stdout: No space left on device\n")
    with opened(closed_pipe()) as pipe, redirect_stdout(pipe):
        assert cli(*arguments) == (0, "", "")
    with redirect_stdout(None):
        assert cli(*arguments) == (0, "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
def test_work_goes_on_when_stderr_is_full(cli):
    write_record("a.log")
    with open("/dev/full", "w", 1) as full, redirect_stderr(full):
        status, out, _ = cli(*BEST, "b.log", "--json")
    assert (status, json.loads(out)[0]["workload"]) == (0, DENSE)


def test_no_valid_kernel_is_status_1_and_the_others_are_tuned(cli):
    status, out, err = cli(
        "tune", "contiguous:shape=8,perm=0", DENSE, "--knob", "unroll=1", "--trials", 1, "--target", CPU, "--json"
    )
    assert (status, [row["trials"] for row in json.loads(out)]) == (1, [0, 1])
    assert "no knob named unroll" in err


def test_a_script_with_no_main_guard():
    Path("script.py").write_text(f"import autotune\nprint(autotune.tune([{DENSE!r}], {CPU!r}, trials=1)[0].trials)")
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "1\n"


def children_of(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_tuner_leaves_its_records_and_no_worker(sent, status):
    arguments = ["tune", DENSE, "--trials", "1000000", "--target", CPU]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(COMMAND + arguments, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as tuner:
        try:
            wait_until(lambda: os.path.exists("autotune.log") and os.path.getsize("autotune.log"))
            workers = children_of(tuner.pid)
        finally:
            tuner.send_signal(sent)
        try:
            assert "Traceback" not in tuner.communicate(timeout=90)[1]
        finally:
            tuner.kill()  # else one that missed the signal would hang the whole run
    assert tuner.returncode == status
    assert workers
    wait_until(lambda: not any(map(is_running, workers)))
    assert next(read_logs(["autotune.log"])).record.is_ok
