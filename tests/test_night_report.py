"""The report of a nightly history, from nights that run on a scripted device."""

import json
import re
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from html import unescape
from itertools import chain, groupby, pairwise
from pathlib import Path

import msgspec
import pytest
from helpers import space_of
from scripted_nights import DEVICE, ScriptedDevice

from autotune import AutotuneWarning, __version__
from autotune.cli import main
from autotune.jobs.bench import row_of
from autotune.jobs.nightly import archive, job, night, vendor
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.summary import Night
from autotune.jobs.report import long_logs
from autotune.jobs.report.sources import RecoveredNight, read_sources
from autotune.jobs.report.trends import job_trends
from autotune.logs import record
from autotune.logs.files import log_files, read_logs, write_log
from autotune.measure.remote.wire import PeerTime

A, B = "dense:m=64,n=64,k=64", "dense:m=32,n=64,k=48"
FIRST = datetime(2025, 3, 1, 2, tzinfo=UTC)
HISTORY = Path("hub-history")
LOG, NIGHTS = HISTORY / "cuda-scripted-40cu.jsonl", HISTORY / "nights"
JOBS = f'logs = "hub"\n[[job]]\nname = "layers"\nsources = ["{B}", "{A}"]\nnew_trials = 0\ntuner = "random"'
STORY = ["new", "kept", "improved", "busy", "wrong", "broken", "slower", "kept", "slower", "slower"]  # of A
FROM_RECORDS = [*STORY[:7], "slower", *STORY[8:]]  # they do not show --accept-slower


@pytest.fixture(scope="module")
def ten_nights(tmp_path_factory):
    """A folder with their hub and history. The driver changes on the ninth, and the version on the fourth."""
    folder, device, start = tmp_path_factory.mktemp("nights"), ScriptedDevice(), time.time()
    days = 0

    def now():
        return (FIRST + timedelta(days)).timestamp() + time.time() - start

    class Calendar(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.fromtimestamp(now(), tz)

    def published():
        [own] = (entry.record for entry in read_logs(["hub"]) if entry.record.input.workload == A)
        return space_of(A, DEVICE).restore(own.config.schedule, own.config.knobs).plan.program()

    def run(*options, standing=None, others=None):
        nonlocal days
        if standing:
            device.special[published()] = standing
        if others:
            device.usual = lambda program: others if program.buffers[0].nbytes == 64 * 64 * 4 else 5e-4
        main(["nightly", "jobs.toml", *map(str, options)])
        days += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(job, "Placement", device)
        patch.setattr(record, "time", now)
        patch.setattr(night, "datetime", Calendar)
        patch.setattr(vendor, "bench", lambda task, *_: row_of(task, "", {"tuned": 1, "default": 2}, peers))
        peers = [PeerTime("cuBLAS", 1.5, True)]
        job.chance.seed(0)
        Path("jobs.toml").write_text(JOBS)
        device.device = replace(DEVICE, driver="old")
        run("--new-trials", 2, others=2e-3)
        run(standing=2e-3)
        run("--new-trials", 3, others=1e-3)
        for module in (night, record):
            patch.setattr(module, "VERSION", "9.9")
        device.load = 2
        run()
        device.load = 1
        run(standing="wrong_result")
        run(standing="compile_error")
        run(standing=1.3e-3, others=2e-3)
        run("--accept-slower")
        device.device, peers = replace(DEVICE, driver="new"), [PeerTime("cuBLAS", 1.4, True)]
        run(standing=1.95e-3)
        run()
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def history(ten_nights):
    shutil.copytree(ten_nights, ".", dirs_exist_ok=True)


def as_the_release_left_it():
    shutil.rmtree(NIGHTS)
    last = json.loads((HISTORY / "nightly.json").read_text())
    del last["run"], last["autotune_version"], last["jobs"][0]["driver"]
    for each in last["jobs"][0]["workloads"]:
        del each["at"], each["points"]
    (HISTORY / "nightly.json").write_text(json.dumps(last))
    # It marked no rounds, and a challenger's second comparison has the standing best first.
    records = [entry.record for entry in read_logs([LOG])]
    rounds = [list(own) for _, own in groupby(records, lambda each: each.result.round or id(each))]
    for before, own in pairwise(rounds):
        if len(own) == 2 and [each.config for each in before] == [each.config for each in own]:
            own.reverse()
            own[0].result.time, own[1].result.time = sorted(each.result.time for each in own)
    for each in records:
        each.result.round = msgspec.UNSET
    write_log(LOG, chain(*rounds))


def jobs_of(*paths):
    return job_trends(read_sources(list(map(Path, paths or [HISTORY])), False).nights, 400)


def page(*arguments):
    """Its text, with no markup."""
    assert main(["report", *map(str, arguments or [HISTORY]), "-o", "page.html"]) == 0
    body = Path("page.html").read_text().partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]*>", "", re.sub("<svg.*?</svg>", " ", body))).split())


def keep(*nights, name="job"):
    """Each is a list of outcomes, or a job's."""
    for number, each in enumerate(nights):
        own = each if isinstance(each, JobOutcome) else JobOutcome(name, "done", "GPU", "hub/gpu", workloads=each)
        archive.keep(HISTORY, Night((FIRST + timedelta(number)).isoformat(), [own], True, "1", f"{name}{number:03}"))


def kept(workload, seconds, ratio=None):
    return WorkloadOutcome(workload, "kept", after=seconds, relative_speed=ratio)


def test_the_page_opens_with_the_regression_its_driver_and_every_nights_numbers(history):
    text = page()
    in_order = [
        "1 workload regressed or failed when last judged",
        "[2] 2025-03-09: driver old to new",
        f"{A} Slower since 2025-03-09, 2 nights. It took 1.3 ms, and now takes 1.50",
        "It began with the new driver [2]",
        "2025 03-10 1.95 ms 1.40 slower 1.50x its time",
        "03-09 1.95 ms 1.40 slower [2] 03-08 1.3 ms 1.50 kept",
        "03-05 1 ms 1.50 wrong, replaced",
        "03-04 2 ms 1.50 busy [1] 03-03 1 ms 1.50 improved 03-02 2 ms 1.50 kept 03-01 2 ms 1.50 new",
        "2 workloads over 10 nights",
        f"[1] 2025-03-04: version {__version__} to 9.9",
        B,
        "Best kernels",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), text)
    assert "<script" not in Path("page.html").read_text()


def test_what_a_night_keeps_is_no_log_and_a_hub_or_a_named_log_has_no_nights(history):
    assert len(list(NIGHTS.iterdir())) == 10
    assert log_files([HISTORY]) == [LOG]
    Path("hub/nightly.lock").touch()
    assert jobs_of("hub") == jobs_of(LOG) == []


@pytest.mark.parametrize("is_long", [False, True])
def test_the_records_alone_give_the_same_verdicts_times_and_changes(history, monkeypatch, is_long):
    [told] = jobs_of()
    as_the_release_left_it()
    if is_long:
        monkeypatch.setattr(long_logs, "MOST_BYTES", 5000)
        monkeypatch.setattr(long_logs, "_BLOCK", 2000)
    [found] = jobs_of()
    assert (found.title, found.changes) == ("layers on Scripted", told.changes)
    assert [each.verdicts for each in found.trends] == [FROM_RECORDS, told.trends[1].verdicts]
    for one, other in zip(found.trends, told.trends, strict=True):
        assert one.seconds == pytest.approx(other.seconds, nan_ok=True)
    assert [each.relative_speed for each in found.trends[0].outcomes] == [None] * 9 + [1.4]


def test_records_with_no_results_at_all_are_an_unnamed_job(history):
    shutil.rmtree(NIGHTS)
    (HISTORY / "nightly.json").unlink()
    [found] = jobs_of()
    assert (found.title, found.trends[0].verdicts) == ("Unnamed job on Scripted", FROM_RECORDS)


def test_the_first_night_after_an_upgrade_keeps_the_last_one_before_it(history, monkeypatch):
    as_the_release_left_it()
    monkeypatch.setattr(job, "Placement", ScriptedDevice())
    main(["nightly", "jobs.toml", "--no-vendor"])
    [found] = jobs_of()
    assert [run.is_recovered for run in found.runs] == [True] * 9 + [False] * 2
    assert found.runs[9].outcome.workloads[0].relative_speed == 1.4


def test_a_long_log_is_read_only_at_its_end_and_where_results_are_missing(history, monkeypatch):
    monkeypatch.setattr(long_logs, "MOST_BYTES", 5000)
    monkeypatch.setattr(long_logs, "_LEAST_SPLIT", 1000)
    sorted(NIGHTS.iterdir())[0].unlink()
    every = [entry.record for entry in read_logs([LOG])]
    with LOG.open("a") as file:
        file.write('{"version": 1, "result": {"confirmed": true')
    with pytest.warns(AutotuneWarning, match="skipped"):
        sources, cut, whole = read_sources([HISTORY], False), page(), page(HISTORY, "--all-trials")
        unknown = list(long_logs.confirmations(LOG, lambda first, _: first > (FIRST + timedelta(0.5)).timestamp()))
    assert [isinstance(each, RecoveredNight) for each in sources.nights] == [True] + [False] * 9
    assert 0 < len(sources.entries) < len(every) / 2 > len(unknown)
    assert [entry.record for entry in sources.entries] == every[-len(sources.entries) :]
    assert ["only its latest trials" in cut, "Tuning gained" in cut, "Tuning gained" in whole] == [True, False, True]


def test_results_are_read_however_they_were_saved_and_a_damaged_one_is_skipped(history):
    first, second, third, *_ = sorted(NIGHTS.iterdir())
    first.write_text(first.read_text(), encoding="utf-16")
    second.write_text(second.read_text()[:300])
    third.rename("copy.json")
    with pytest.warns(AutotuneWarning, match=f"{second.name} does not hold a night's results"):
        [found] = jobs_of(HISTORY, "copy.json", HISTORY / "nightly.json")
    assert found.trends[0].verdicts == STORY
    assert [run.is_recovered for run in found.runs] == [False, True] + [False] * 8


def test_the_worst_news_comes_first():
    def night_of(number):
        late, last = number >= 30, number == 39
        return [
            kept("steady", 1, 1),
            kept("one bad night", 2 if last else 1),
            WorkloadOutcome("improved", "improved" if last else "kept", after=1),
            WorkloadOutcome("earlier", "broken" if number == 9 else "kept", after=1),
            kept("crept", 1.01**number),
            kept("overtaken", 1, 0.5 if late else 1),
            WorkloadOutcome("recent", "wrong" if number == 37 else "kept", after=1),
            WorkloadOutcome("slower", "busy" if last else "slower" if late else "kept", after=2 if late else 1),
            WorkloadOutcome("wrong", "not_reached" if last else "wrong" if late else "kept", after=None if late else 1),
            *[WorkloadOutcome("dropped", "slower", after=9)] * (not late),
        ]

    keep(*[[kept("other", 1)]] * 40, name="calm")
    keep(*map(night_of, range(40)))
    keep([WorkloadOutcome("old", "wrong")], name="stopped")
    first, calm, stopped = jobs_of()
    assert [(each.workload, each.group) for each in first.trends] == [
        *[("wrong", "open"), ("slower", "open"), ("recent", "recent"), ("overtaken", "drifted"), ("crept", "drifted")],
        *[("earlier", "earlier"), ("improved", "improved"), ("one bad night", "steady"), ("steady", "steady")],
        ("dropped", "gone"),
    ]
    assert calm.alarms == stopped.alarms == []
    text = page()
    assert "overtaken Lost ground to the vendor after 2025-03-30: 1.00" in text
    assert text.index("crept Slowed") < text.index("other Kept") < text.index("old Wrong")
    assert "35 earlier nights left out" in page(HISTORY, "--nights", 5)


def test_a_workload_that_joins_leaves_or_is_not_reached_does_not_move_its_jobs_time():
    a, b = kept("a", 1), kept("b", 100)
    keep([a], [a, b], [kept("a", 0.25), WorkloadOutcome("b")], [b])
    assert jobs_of()[0].seconds == pytest.approx([1, 1, 0.5, 0.5])


def test_a_job_that_failed_before_it_had_a_device_leads_the_page():
    keep([WorkloadOutcome("a", "slower")], name="other")
    keep([kept("a", 1)], JobOutcome("job", "failed", note="no driver"))
    keep(JobOutcome("never", "failed"), name="never")
    assert re.search(
        "2 jobs did not finish.*job on GPU The job failed on 2025-03-02. no driver.*Regressions: other", page()
    )


def test_names_stay_text_and_impossible_times_are_left_out_of_the_charts():
    text = "\"'><script>alert(1)</script>{{ 7 * 7 }}, &amp;"
    times = (1, -1, 0, float("nan"), float("inf"), 1e-300)
    outcomes = [
        WorkloadOutcome(text, "wrong", after=each, vendor=text, relative_speed=each, note=text) for each in times
    ]
    keep(*(JobOutcome(text, "failed", text, text, 1, text, [each], f"{text}{each.after}") for each in outcomes))
    shown = page()
    assert shown.count("alert(1)") == shown.count(text) > 10
    assert not re.search(r'<script| [dxy]="[^"]*(nan|inf)', Path("page.html").read_text())


def test_a_night_of_a_workload_takes_under_50_bytes():
    sizes = []
    for nights in (20, 120):
        keep(*([kept(f"w{each}", 1.2345e-4 + night % 3 * 1e-6, 1.23) for each in range(10)] for night in range(nights)))
        page()
        sizes.append(Path("page.html").stat().st_size)
    assert (sizes[1] - sizes[0]) / (100 * 10) < 50  # so that 500 workloads and 365 nights fit in 10 MB
