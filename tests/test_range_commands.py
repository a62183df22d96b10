"""Logs of ranges, as `best`, `bench` and `report` read them, and their programs on remote devices."""

import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import CPU, cpu_info, record_of, space_of

import autotune
from autotune import AutotuneError, AutotuneWarning, Task
from autotune.cli import main
from autotune.jobs import bench
from autotune.jobs.report.searches import by_workload, searches_by_model
from autotune.logs.files import read_logs, write_log
from autotune.logs.lines import line_of
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.measure.remote.wire import Offer, PeerTime
from autotune.search.problems import random_problem

DENSE, OWN = "dense:m=1..64,n=24,k=40", "shifted:rows=2..64/2,by=-2..2"


@autotune.workload
def shifted(rows: int, by: int):
    x = autotune.tensor("x", rows)
    return autotune.compute(rows, lambda i: x[i] + by)


def config(m, vector):
    return space_of(Task.parse(DENSE).pointed({"m": m}), cpu_info(), "dense.cpu", vector=vector).default


@pytest.fixture(scope="module")
def configs():
    return {"narrow": config(64, 2), "wide": config(64, 4)}


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch, configs):
    """The narrow config wins at 1 and 4, and the wide one at 16 and 64."""
    monkeypatch.chdir(tmp_path)
    trials = [(m, name) for m in (64, 1, 4, 16) for name in configs]
    times = [m * 1e-6 * (1 if (m < 16) == (name == "narrow") else 2) for m, name in trials]
    records = [
        record_of(Task.parse(DENSE).pointed({"m": m}), configs[name], times[at], time=at + 1)
        for at, (m, name) in enumerate(trials)
    ]
    write_log("autotune.log", records)


def rows_of(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


def test_best_shows_the_cover_and_compacting_keeps_it(configs, capsys):
    rows, _ = rows_of(capsys, "best", "autotune.log")
    cover = [({"m": 4}, configs["narrow"].knobs), ({"m": 64}, configs["wide"].knobs)]
    assert [(row["up_to"], row["knobs"]) for row in rows] == cover
    assert rows_of(capsys, "best", "autotune.log", "-o", "small.log")[0] == rows
    with autotune.apply_best("small.log"):
        assert [(at, knobs) for at, _, knobs in autotune.explain(DENSE, CPU).cover] == cover


def test_bench_times_what_serves_each_size(configs, capsys, monkeypatch):
    def scripted(task, target, problem, programs, _):
        serving = configs["narrow" if task.m <= 4 else "wide"]
        assert programs["tuned"] == serving.plan.unbound().at({"m": task.m})
        return dict.fromkeys(programs, 3.0) | {"tuned": 1.0}, [PeerTime("blas", 8.0 if task.m == 33 else 2.0, True)]

    monkeypatch.setattr(bench, "time_side_by_side", scripted)
    rows, said = rows_of(capsys, "bench", DENSE, "dense:m=33,n=24,k=40", "--target", CPU)
    assert [row.get("at") for row in rows] == [*({"m": m} for m in (1, 3, 11, 45, 64)), None]
    assert f"{DENSE}: vendor/ours 2.00, fallback/tuned 3.00" in said
    assert "geometric mean 4.00, lowest 2.00" in said  # the range counts once


def test_a_report_shows_a_range_as_one_search():
    [points] = searches_by_model(read_logs(["autotune.log"])).values()
    [search] = by_workload(points)
    assert search.curve == [(1, 0.125), (2, 0.25), (3, 0.5), (4, 0.5), (5, 0.75), (6, 0.75), (7, 0.875), (8, 1)]
    assert main(["report", "autotune.log", "-o", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert all(text in page for text in ("1 workload, 8 trials", "2 configs at 4 points", "<code>m=16</code>"))
    assert page.count('class="point last"') == 2


def test_a_server_that_would_drop_the_scalars_is_refused(configs):
    offers = [Offer(cpu_info(), CPU, "elder", 1, "0.1.0", None)]
    fleet = SimpleNamespace(device=cpu_info(), offers=lambda: offers, close=lambda: None)
    with closing(RemoteMeasurer(fleet, 10, 1)) as measurer:
        [future] = measurer.submit(
            random_problem(Task.parse(DENSE).timed.definition, 0), [configs["wide"].plan.program()]
        )
        with pytest.raises(AutotuneError, match="on elder is too old to run the kernels of a range"):
            future.result()


def line_with(workload, at, version=2):
    task = Task.parse(OWN).pointed({"rows": 8, "by": 0})
    record = json.loads(line_of(record_of(task, space_of("shifted:rows=8,by=0", cpu_info()).default)))
    assert record["version"] == 2  # which the first release skips, whoever defined the workload
    record["input"] |= {"workload": workload, "at": at, "definition": "" if workload.startswith("dense") else "ab"}
    return json.dumps(record | {"version": version})


@pytest.mark.parametrize(
    ("workload", "at", "cause"),
    [
        (DENSE, None, "`at` is missing, but dense:m=1..64,n=24,k=40 needs a size for m"),
        (DENSE, {"n": 4}, "`at` is n=4, but .* needs a size for m"),
        (DENSE, {"m": 65}, r"`at` has m=65, outside the range 1\.\.64"),
        (DENSE, {"m": 1.5}, r"Expected `int`.*input\.at"),
        (DENSE, [4], r"Expected `object`.*input\.at"),
        ("dense:m=4,n=24,k=40", {"m": 4}, "`at` is m=4, but .* is no range"),
        ("not_imported:rows=2..64/2,by=-2..2", {}, "`at` is missing, but .* needs a size for rows, by"),
        ("not_imported:rows=2..64/2,by=-2..2", {"rows": 3, "by": 0}, r"`at` has rows=3, outside the range 2\.\.64/2"),
        ("not_imported:rows=9..2", {"rows": 3}, ".*reversed"),
    ],
)
def test_a_damaged_point_is_named_and_the_rest_is_used(workload, at, cause):
    Path("edited.log").write_text(line_with(workload, at) + "\n" + Path("autotune.log").read_text())
    with pytest.warns(AutotuneWarning, match=f"edited.log:1: skipped: {cause}"):
        assert len(list(read_logs(["edited.log"]))) == 8


@pytest.mark.parametrize("version", [1, 2])
def test_an_editors_spelling_of_a_point_makes_no_difference(version):
    Path("edited.log").write_text(line_with(OWN, {"by": "-1", " Rows": 8.0}, version))
    [entry] = read_logs(["edited.log"])
    assert list(entry.record.input.at.items()) == [("rows", 8), ("by", -1)]
