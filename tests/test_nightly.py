"""Nights on a scripted device, and one on the CPU."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import CPU, record_of, space_of
from markdown_it import MarkdownIt
from scripted_nights import DEVICE, ScriptedDevice

import autotune
from autotune import Task
from autotune.cli import main
from autotune.jobs.bench import row_of
from autotune.jobs.nightly import job, vendor
from autotune.jobs.nightly.control import Control
from autotune.jobs.nightly.jobs_file import read_jobs
from autotune.jobs.nightly.night import run_night
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.stores import History
from autotune.jobs.nightly.summary import Night
from autotune.logs.files import read_logs, write_log
from autotune.measure.protocol import Measurement
from autotune.measure.remote.wire import PeerTime

A, B = "dense:m=64,n=64,k=64", "dense:m=32,n=64,k=48"
HUB, HISTORY = (Path(folder, "cuda-scripted-40cu.jsonl") for folder in ("hub", "hub-history"))


def write_jobs(*sources, more=""):
    keys = f'name = "layers"\nsources = {json.dumps(sources)}\nnew_trials = 4\ntuner = "random"\nvendor = false'
    Path("jobs.toml").write_text(f'logs = "hub"\n[[job]]\n{keys}\n{more}')


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jobs(A)
    job.chance.seed(0)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(job, "Placement", scripted := ScriptedDevice())
    return scripted


def night(*options, status=0):
    """The first workload's outcome."""
    assert main(["nightly", "jobs.toml", *map(str, options)]) == status
    return next(iter(jobs()[0]["workloads"]), None)


def jobs():
    return json.loads(Path("hub-history/nightly.json").read_text())["jobs"]


def records(path):
    return [entry.record for entry in read_logs([path])]


def published_program():
    [record] = records(HUB)
    return space_of(A, DEVICE).restore(record.config.schedule, record.config.knobs).plan.program()


@pytest.fixture
def standing(device):
    """After a first night: the published program, which takes 1 ms while all others take 2."""
    device.usual = lambda program: 1e-3
    assert night()["verdict"] == "new"
    device.usual, device.special = lambda program: 2e-3, {published_program(): 1e-3}
    return published_program()


def test_nights_go_on_from_each_other_and_the_hub_holds_only_the_best(device):
    write_jobs(A, B)
    for count in (1, 2):
        assert night()["trials"] == 4
        trials = [record for record in records(HISTORY) if not record.result.confirmed]
        assert len({(record.input.workload, record.config.key) for record in trials}) == len(trials) == 8 * count
    assert list(Path("hub").iterdir()) == [HUB]
    assert [record.input.workload for record in records(HUB)] == [B, A]
    for best in records(HUB):
        fastest = min(record.seconds for record in trials if record.input == best.input)
        assert fastest <= best.seconds <= 1.02 * fastest


def test_a_checkout_with_only_the_hub_tries_other_configs_and_leaves_it_unchanged(standing):
    before, tried = HUB.read_bytes(), {record.config.key for record in records(HISTORY)}
    shutil.rmtree("hub-history")
    assert night()["verdict"] == "kept"
    assert HUB.read_bytes() == before
    assert len({record.config.key for record in records(HISTORY)} - tried) >= 3


@pytest.mark.parametrize(
    ("challenger", "spread", "verdict"),
    [
        (0.9e-3, 0.01, "improved"),
        (0.99e-3, 0, "kept"),
        (0.9e-3, 0.2, "kept"),
        (lambda is_trial: 1e-4 if is_trial else 2e-3, 0, "kept"),
    ],
    ids=["clear gain", "tiny gain", "within noise", "lucky trial"],
)
def test_a_challenger_must_win_beyond_noise(device, standing, challenger, spread, verdict):
    device.usual, device.spread = lambda program: challenger, spread
    outcome = night()
    assert (outcome["verdict"], outcome["before"]) == (verdict, 1e-3)
    assert outcome["after"] == records(HUB)[0].seconds == (0.9e-3 if verdict == "improved" else 1e-3)
    assert (published_program() == standing) == (verdict == "kept")


def test_a_rows_times_agree_with_its_ratio(device, standing, capsys):
    device.usual, device.load = lambda program: 0.5e-3, 1.1
    night()
    assert "| improved 2.00x | 1.1 ms | 550 " in capsys.readouterr().out


def test_a_timeout_on_a_busy_device_revokes_nothing(device, standing):
    before = HISTORY.read_bytes()
    device.load, device.special[standing] = 2, "timeout"
    assert night("--new-trials", 0)["verdict"] == "busy"
    assert HISTORY.read_bytes() == before


def test_a_device_that_got_faster_does_not_make_a_slower_config_win(device, standing):
    device.load = 0.25
    assert night()["verdict"] == "kept"
    assert (published_program(), records(HUB)[0].seconds) == (standing, 0.25e-3)


def test_a_slower_best_is_reported_until_it_is_accepted(device, standing):
    device.usual, device.special = lambda program: 2e-3, {standing: 1.5e-3}
    HISTORY.unlink()
    before = HUB.read_bytes()
    for _ in range(2):
        outcome = night("--new-trials", 0, status=1)
        assert (outcome["verdict"], outcome["before"], outcome["after"]) == ("slower", 1e-3, 1.5e-3)
        assert HUB.read_bytes() == before
    assert night("--accept-slower")["verdict"] == night()["verdict"] == "kept"
    assert records(HUB)[0].seconds == 1.5e-3


@pytest.mark.parametrize(("own", "verdict", "status"), [(1e-3, "busy", 0), ("timeout", "busy", 0), (9e-3, "slower", 1)])
def test_a_busy_device_excuses_only_what_it_explains(device, standing, own, verdict, status):
    device.load, device.special[standing] = 2, own
    assert night("--new-trials", 0, status=status)["verdict"] == verdict


@pytest.mark.parametrize(
    ("fault", "verdict"), [("wrong_result", "wrong"), ("compile_error", "broken"), (5e-3, "slower")]
)
def test_a_best_that_went_bad_is_reported_and_replaced(device, standing, fault, verdict):
    device.special[standing] = fault
    outcome = night(status=1)
    assert (outcome["verdict"], outcome["is_replaced"], outcome["after"]) == (verdict, True, 2e-3)
    assert published_program() != standing
    assert night()["verdict"] == "kept"


def test_a_best_that_is_wrong_only_once_is_withdrawn(device, standing):
    answers = iter(["wrong_result"])
    device.special[standing] = lambda is_trial: next(answers, 1e-3)
    assert night(status=1)["verdict"] == "wrong"
    assert published_program() != standing


@pytest.mark.parametrize(("fault", "left"), [("wrong_result", 0), ("runtime_error", 1)])
def test_with_no_successor_only_a_wrong_result_leaves_the_hub(device, standing, fault, left):
    device.usual, device.special = lambda program: fault, {}
    assert night(status=1)["after"] is None
    assert len(records(HUB)) == left


def test_a_record_that_no_longer_builds_is_reported_and_replaced(standing):
    HUB.write_text(HUB.read_text().replace('"knobs": {', '"knobs": {"retired": 1, '))
    outcome = night(status=1)
    assert (outcome["verdict"], outcome["is_replaced"]) == ("broken", True)
    assert "retired" in outcome["note"]


def test_a_device_that_fails_the_controls_changes_nothing(device, standing):
    before = HUB.read_bytes(), HISTORY.read_bytes()
    device.control_status = device.special[standing] = "wrong_result"
    night(status=1)
    assert "control kernel" in jobs()[0]["note"]
    assert (HUB.read_bytes(), HISTORY.read_bytes()) == before


def test_records_from_elsewhere_are_adopted_or_left_alone(device):
    others = record_of(B, space_of(B, DEVICE).default, 1e-9)
    write_log(HUB, [others, record_of(A, space_of(A, DEVICE).default, 1e-9)])
    assert night("--new-trials", 0)["verdict"] == "kept"  # with no control beside it, its time proves nothing
    assert records(HUB)[0] == others
    assert len(records(HUB)[1].result.control) == 3


def test_a_hub_with_unreadable_lines_is_not_rewritten(standing):
    HUB.write_text(text := f"<<<<<<< HEAD\n{HUB.read_text()}")
    night(status=1)
    assert "would lose them" in jobs()[0]["note"]
    assert HUB.read_text() == text


def test_failures_do_not_stop_other_workloads_or_jobs_and_jobs_can_be_picked(device):
    Path("exits.py").write_text("raise SystemExit(0)")
    failing = (
        '[[job]]\nname = "lost"\nsources = "none.txt"\n[[job]]\nname = "exits"\nimports = "exits.py"\nsources = "x"'
    )
    write_jobs(B, A, more=failing)
    device.usual = lambda program: 1e-3 if program.buffers[0].nbytes == 64 * 64 * 4 else "compile_error"
    night("--job", "Lost", "--job", "exits", "--job", "layers", status=1)
    assert [each["status"] for each in jobs()] == ["failed", "failed", "done"]
    assert "none.txt" in jobs()[0]["note"]
    assert [each["verdict"] for each in jobs()[2]["workloads"]] == ["failed", "new"]
    assert main(["nightly", "jobs.toml", "--job", "layer"]) == 2


def test_sources_are_read_beside_the_jobs_file(device, tmp_path, monkeypatch):
    write_jobs(A, more='[[job]]\nname = "net"\nsources = "n.onnx"\nshapes = "x=1x3"\ndtype = "float16"')
    monkeypatch.chdir(tmp_path.parent)
    calls = []

    def count_tasks(sources, imports, *for_models):
        calls.append((Path.cwd(), sources, *for_models))
        return Counter()

    file = read_jobs(tmp_path / "jobs.toml")
    run_night(file, file.jobs, count_tasks)
    assert calls == [(tmp_path, [A], (), None), (tmp_path, ["n.onnx"], ("x=1x3",), "float16")]


def test_a_budget_ends_endless_trials_and_what_they_found_is_published(device):
    outcome = night("--new-trials", 10**6, "--time-budget", "1.5s")
    assert outcome["verdict"] == "new"
    assert 0 < outcome["trials"] < 10**6


def test_a_budget_ends_a_night_whose_trials_never_return(device, standing):
    device.hangs_in_trials = True
    outcome = night("--time-budget", "1s")
    assert (outcome["verdict"], outcome["trials"]) == ("kept", 0)


def test_workloads_without_a_record_come_first_and_then_the_longest_untouched(device):
    device.shares_host, third = True, "dense:m=8,n=8,k=8"
    for sources in ([B], [A], [A, B, third]):
        earlier = len(records(HISTORY)) if HISTORY.exists() else 0
        write_jobs(*sources)
        night()
    assert list(dict.fromkeys(record.input.workload for record in records(HISTORY)[earlier:])) == [third, B, A]


def test_a_long_history_is_recalled_in_part_with_its_best_and_without_what_was_revoked():
    candidate = space_of(A, DEVICE).default
    long = [record_of(A, candidate, 1 + number, time=1 + number) for number in range(2000)]
    for number, record in enumerate(long):
        record.config.knobs = {"number": number}
    long.insert(5, record_of(A, candidate, status="wrong_result", time=5))
    long[5].config = long[0].config
    write_log(HISTORY, long)
    recalled = [entry.record.config.knobs["number"] for entry in History(HISTORY.parent, DEVICE).recall()[A]]
    assert (recalled[0], recalled[-1]) == (1, 1999)
    assert len(recalled) <= 400


def test_vendor_times_are_shown_where_asked_for_and_where_there_is_time(device, monkeypatch, capsys):
    monkeypatch.setattr(
        vendor, "bench", lambda *_: row_of(A, "", {"tuned": 1, "default": 2}, [PeerTime("cuBLAS", 1.5, True)])
    )
    Path("jobs.toml").write_text(Path("jobs.toml").read_text().replace("vendor = false", ""))
    assert night()["relative_speed"] == 1.5
    assert "| 1.5 s `cuBLAS` | 1.50 | 1 s |" in capsys.readouterr().out
    assert night("--no-vendor")["vendor"] is night("--time-budget", 10)["vendor"] is None
    assert "no time was left" in jobs()[0]["note"]


def test_a_second_run_is_refused_while_one_is_going(standing, capsys):
    before = Path("hub-history/nightly.json").read_bytes()
    with FileLock("hub-history/nightly.lock"):
        assert main(["nightly", "jobs.toml"]) == 2
    assert "still going" in capsys.readouterr().err
    assert Path("hub-history/nightly.json").read_bytes() == before


def test_names_and_messages_stay_text_in_the_markdown():
    text = "a | <b>@all</b> \\| ` [x](y)\n# heading"
    outcome = JobOutcome(text, "failed", text, note=text, workloads=[WorkloadOutcome(text, "wrong", 1e-3, note=text)])
    tokens = MarkdownIt().enable("table").parse(Night("today", [outcome]).as_markdown())
    inline = [child for token in tokens for child in token.children or ()]
    assert [child.type for child in inline if "@all" in child.content] == ["code_inline"] * 5
    cells = [token.content for before, token in pairwise(tokens) if before.type == "td_open"]
    assert cells[2:] == ["1 ms", "-", "-", "-"]


def test_the_markdown_fits_a_comment_and_keeps_the_regressions():
    kept = [WorkloadOutcome(f"{A},n={number}", "kept", 1, 1, 1) for number in range(3000)]
    markdown = Night(
        "", [JobOutcome("a", "done", workloads=kept), JobOutcome("b", workloads=[WorkloadOutcome(B, "slower")])]
    ).as_markdown()
    assert len(markdown) < 65536
    assert f"`{B}` | **slower**" in markdown
    assert "more rows are in nightly.json" in markdown


def test_kills_at_random_moments_lose_no_record_and_tear_no_file(recwarn):
    write_jobs(*(f"dense:m={m},n=32,k=16" for m in range(1, 200)))
    rng, published, finished = random.Random(0), set(), Path("finished.txt")
    finished.touch()
    command = [sys.executable, Path(__file__).with_name("scripted_nights.py"), "jobs.toml"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as nights:
        for ending in [signal.SIGKILL] * 10 + [signal.SIGTERM]:
            enough = finished.stat().st_size + rng.randrange(15, 40)
            print(file=nights.stdin, flush=True)
            pid = int(nights.stdout.readline())
            while finished.stat().st_size < enough:
                os.kill(pid, 0)  # raises if it has ended by itself
                time.sleep(0.001)
            time.sleep(rng.random() / 50)
            os.kill(pid, ending)
            assert int(nights.stdout.readline()) == (130 if ending == signal.SIGTERM else -ending)
            assert len(records(HISTORY)) >= finished.stat().st_size
            now = {record.input.workload for record in records(HUB)} if HUB.exists() else set()
            assert now >= published
            published = now
            assert jobs()[0]["status"] == "interrupted"
    assert not [warning for warning in recwarn if str(HUB) in str(warning.message)]
    assert len(published) > 10
    assert list(Path("hub").iterdir()) == [HUB]
    assert published >= {each["workload"] for each in jobs()[0]["workloads"] if each["verdict"] == "new"}
    assert "not finished" in Path("hub-history/nightly.md").read_text()


def test_the_control_kernels_compile_for_cuda():
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")

    def compare(problem, programs):
        launches = [program.run[0] for program in programs]
        assert all(each.name.encode() in nvrtc.compile_cubin(each.source, "sm_75") for each in launches)
        return [Measurement("ok", (2e-6,))] * len(programs)

    assert Control(DEVICE, compare).slowdown([2e-6, 1e-6, 4e-6]) == 2


@pytest.mark.parametrize("target", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_night_publishes_what_apply_best_then_runs(target):
    write_jobs(A, more=f'target = "{target}"')
    assert night("--new-trials", 1)["verdict"] == "new"
    [record] = records("hub")
    with autotune.apply_best("hub", strict=True):
        assert autotune.explain(Task.parse(A), target).knobs == record.config.knobs


RANGE = "dense:m=1..16,n=64,k=64"


def hub_by_point():
    return {record.input.at["m"]: record for record in records(HUB)}


@pytest.fixture
def cover(device):
    """After a first night on a range: the hub's records."""
    write_jobs(RANGE)
    device.usual = lambda program: 1e-3
    outcome = night()
    assert (outcome["verdict"], outcome["trials"], outcome["after"]) == ("new", 4, pytest.approx(1e-3))
    assert [each["at"]["m"] for each in outcome["points"]] == list(hub_by_point()) == [1, 4, 16]
    return hub_by_point()


def program_at(record, m):
    space = space_of(Task.parse(RANGE).pointed({"m": m}), DEVICE)
    return space.restore(record.config.schedule, record.config.knobs).plan.program()


def test_a_range_is_kept_and_improved_point_by_point(device, cover, capsys):
    before = HUB.read_bytes()
    shutil.rmtree("hub-history")
    assert (night("--new-trials", 0)["verdict"], HUB.read_bytes()) == ("kept", before)
    device.usual, device.special = lambda program: 0.5e-3, {program_at(each, m): 1e-3 for m, each in cover.items()}
    outcome = night("--new-trials", 24)
    assert (outcome["verdict"], outcome["trials"]) == ("improved", 24)
    assert outcome["standing"] / outcome["after"] == pytest.approx(2)
    assert f"| `{RANGE}` | improved 2.00x" in capsys.readouterr().out
    assert all(hub_by_point()[m].seconds == 0.5e-3 for m in cover)


def test_a_range_that_is_slower_at_one_point_says_where(device, cover):
    device.special = {program_at(cover[4], 4): 2e-3}
    outcome = night("--new-trials", 0, status=1)
    assert outcome["verdict"] == "slower"
    assert outcome["note"].startswith("at 1 of 3 points, as at m=4: 2.00x its time")


@pytest.mark.parametrize("has_time", [True, False])
def test_a_config_that_is_wrong_at_a_ragged_size_leaves_every_point(device, cover, has_time, monkeypatch):
    write_log(
        HUB,
        [
            record_of(
                each.input.task,
                space_of(each.input.task, DEVICE).restore(cover[16].config.schedule, cover[16].config.knobs),
            )
            for each in cover.values()
        ],
    )
    shutil.rmtree("hub-history")
    device.special, judge = {program_at(cover[16], 11): "wrong_result"}, job._judge_late
    monkeypatch.setattr(
        job, "_judge_late", lambda s, *rest: (has_time or s.space.task.point["m"] == 16) and judge(s, *rest)
    )
    outcome = night("--new-trials", 0, status=1)
    assert outcome["verdict"] == "wrong"
    assert "at m=11: as scripted" in outcome["note"]
    assert cover[16].config not in [record.config for record in records(HUB)]


def test_a_ranges_vendor_time_is_the_mean_of_its_sizes(device, cover, monkeypatch):
    def scripted(task, *_):
        return row_of(task, "", {"tuned": 1e-3, "default": 1e-3}, [PeerTime("blas", task.point["m"] * 1e-3, True)])

    monkeypatch.setattr(vendor, "bench", scripted)
    Path("jobs.toml").write_text(Path("jobs.toml").read_text().replace("false", "true"))
    outcome = night("--new-trials", 0)
    assert (outcome["vendor"], outcome["relative_speed"]) == ("blas", pytest.approx((1 * 3 * 11 * 16) ** 0.25))


def test_the_history_recalls_every_point_of_a_range(cover):
    write_log(HISTORY, [cover[1], *[cover[16]] * 500])
    recalled = Counter(entry.record.input.at["m"] for entry in History(HISTORY.parent, DEVICE).recall()[RANGE])
    assert recalled[1] == 1 < recalled[16] <= 80
