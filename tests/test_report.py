"""The HTML report."""

import random
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import H100, random_configs, record_of

from autotune.cli import main
from autotune.jobs.report.knob_effects import knob_effects
from autotune.jobs.report.predictions import held_out, share_in_order
from autotune.jobs.report.searches import Search, searches_by_model
from autotune.logs.files import Entry, write_log
from autotune.logs.record import Config, Input, Record, Result, Target

DENSE = "dense:m=512,n=500,k=1000"
ABSENT = replace(H100, name="NVIDIA H100 of another machine")
HOSTILE = "\"'><script>alert(1)</script>{{ 7 * 7 }}, $x^$ &amp;"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Page(HTMLParser):
    def __init__(self, *records):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        write_log("my.log", records)
        assert main(["report", "my.log", "-o", "page.html"]) == 0
        self.feed(Path("page.html").read_text())
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_two_spellings_of_a_device_are_one_model():
    records = [
        record_of(DENSE, *random_configs(DENSE, H100, "simt", 1), device=replace(H100, name=n)) for n in ("A 1", "a  1")
    ]
    [[search]] = searches_by_model(Entry(record, Path(), 0) for record in records).values()
    assert len(search.trials) == 2


def trial(seconds, status="ok", confirmed=False, **knobs):
    result = Result(status, [seconds] if seconds else [], confirmed=confirmed)
    return Record(1, Input(DENSE, Target("opencl", "Gone", 4)), Config("dense.cpu", knobs), result)


def search_of(records):
    return Search([Entry(record, Path(), 0) for record in records])


TRIALS = [
    trial(8e-3, a=1, b=1),
    trial(None, "timeout", a=9, b=1),
    trial(4e-3, a=2, b=1),
    trial(1e-5, a=3, b=3),
    trial(4.4e-3, a=2, b=2),
    trial(None, "wrong_result", True, a=3, b=3),
]


def test_the_page_gives_best_gain_and_failures_for_a_device_that_is_gone():
    page = Page(*TRIALS)
    assert f"{DENSE} 4 ms 128 8 ms 2.00\N{MULTIPLICATION SIGN} 5 dense.cpua=2 b=1" in page.text
    assert all(words in page.text for words in ("timeout: 1", "wrong_result: 1", "Gone is not present"))
    assert [address[:11] for address in page.addresses] == ["data:image/"]


def test_convergence_and_knob_effects_leave_out_a_revoked_config():
    search = search_of(TRIALS)
    assert search.curve == [(1, 0.5), (3, 1), (5, 1)]
    [effects] = knob_effects([search]).values()
    assert effects == [("a", pytest.approx(2), 1, [(2, 1)]), ("b", pytest.approx(1.1), 1, [(1, 1)])]


@pytest.mark.parametrize("confirmed", [False, True])
def test_a_compacted_log_claims_no_gain(confirmed):
    text = Page(trial(1e-3, confirmed=confirmed, a=1)).text
    assert f"{DENSE} 1 ms 512 - - " in text
    assert "gained" not in text


def test_a_workload_with_only_failures_says_so():
    assert "no valid kernel" in Page(trial(None, "compile_error", a=1), trial(None, "compile_error", a=2)).text


def test_predictions_are_made_without_the_trial_that_they_predict():
    candidates = {each.key: each for each in random_configs(DENSE, ABSENT, "dense.simt", 120)}.values()
    rng = random.Random(0)

    def timed(seconds):
        return [record_of(DENSE, each, seconds(each)) for each in candidates]

    # A model that had seen these would know them by heart.
    assert share_in_order(held_out([search_of(timed(lambda _: rng.uniform(1, 9)))], ABSENT), "predicted") < 0.6
    lawful = timed(lambda each: each.plan.estimated_seconds * each.knobs["tile_m"] ** 2)
    points = held_out([search_of(lawful)], ABSENT)
    assert share_in_order(points, "predicted") > 0.8 > share_in_order(points, "roofline")
    page = Page(*lawful)
    assert "not the search's own predictions" in page.text
    assert len(page.addresses) == 2


def test_names_and_messages_stay_text():
    def hostile(status, value):
        given = Input(HOSTILE, Target("cuda", HOSTILE), definition="digest")
        return Record(1, given, Config(HOSTILE, {HOSTILE: value}), Result(status, [1e-3], message=HOSTILE))

    page = Page(hostile("ok", HOSTILE), hostile("ok", 2), hostile("compile_error", 3), *TRIALS)
    assert "script" not in page.tags
    assert page.text.count("alert(1)") == page.text.count(HOSTILE) > 10
    assert all(address.startswith(("data:", "#")) for address in page.addresses)


def test_mistakes_are_named_and_cost_no_file(monkeypatch, capsys):
    write_log("my.log", TRIALS)
    Path("empty.log").touch()
    before = Path("my.log").read_bytes()
    assert main(["report", "my.log", "-o", "my.log"]) == main(["report", "empty.log", "-o", "page.html"]) == 2
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", "my.log", "-o", "page.html"]) == 2
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("end in .html", "no record in empty.log", 'pip install ".[report]"'))
    assert Path("my.log").read_bytes() == before
    assert not Path("page.html").exists()
