"""Jobs files as people save them."""

from pathlib import Path

import pytest

from autotune import AutotuneError
from autotune.jobs.nightly.jobs_file import MOST_BYTES, Job, read_jobs

CLEAN = """logs = "hub"  # [[[[[[[[[ café

[[job]]
name = "resnet"
sources = ["resnet50.onnx", "dense:m=8,n=1000,k=2048"]
new_trials = 32
time_budget = "20m"

[[job]]
name = "remote"
sources = ["a.b.c.d.e.f.g.h.i.txt"]
rpc = ["127.0.0.1:7461"]
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        Path("jobs.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_jobs(Path("jobs.toml"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", " \t\n  ").replace('"hub"', '" hub "').replace(" = ", "\N{NO-BREAK SPACE}= "),
        CLEAN.replace("logs", "LOGS").replace("new_trials", "New-Trials").replace("[[job]]", "[[ Job ]]", 1),
        CLEAN.replace("32", '"32"').replace('"20m"', "1200").replace('["127.0.0.1:7461"]', '"127.0.0.1:7461"'),
    ],
    ids=range(10),
)
def test_every_spelling_reads_alike(read, content, tmp_path):
    file = read(content)
    assert (file.logs, file.history, file.results) == (tmp_path / "hub", *[tmp_path / "hub-history"] * 2)
    assert file.jobs == (
        Job("resnet", ("resnet50.onnx", "dense:m=8,n=1000,k=2048"), new_trials=32, time_budget=1200),
        Job("remote", ("a.b.c.d.e.f.g.h.i.txt",), rpc=("127.0.0.1:7461",)),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("new_trials", "new_trails", ":6: unknown key 'new_trails': did you mean 'new_trials'?"),
        ("rpc", "RCP", ":12: unknown key 'RCP': did you mean 'rpc'?"),
        ("32", "-1", ":6: bad value for new_trials"),
        ("32", "true", ":6: bad value for new_trials"),
        ("32", "9" * 5000, ": not TOML"),
        ('"20m"', '"soon"', ":7: bad value for time_budget: the time budget must be a positive time"),
        ('"20m"', "true", ":7: bad value for time_budget"),
        ('"20m"', "20m", ":7: not TOML"),
        ('"remote"', '"Resnet"', ":10: two jobs are named"),
        ('name = "remote"', "", ":9: the key name is missing"),
        ('"remote"', '"remote"\nNAME = "again"', ": name is given twice"),
        ('"remote"', '"remote"\nhistory = "old"', ":11: history belongs above the first [[job]]"),
        ('"remote"', '"remote"\ntuner = "xg"', ":11: unknown tuner 'xg': did you mean 'xgb'?"),
        ('["a.b.c.d.e.f.g.h.i.txt"]', "[]", ":11: bad value for sources"),
        ("resnet50", "models\\resnet50", ":5: bad value for sources: 'models\\resnet50.onnx' holds a control"),
        ('logs = "hub"', "", ":1: the key logs is missing"),
        ('"hub"', '"hub"\nhistory = "hub/all"', ":2: history must lie outside logs"),
        (CLEAN, 'logs = "hub"', ":1: there is no [[job]]"),
        (CLEAN, 'logs = "hub"\n[job]\nname = "a"', "each job starts with [[job]]"),
        ("32", "[" * 100_000, ":6: nested more than 8 levels"),
        ("new_trials", "a." * 100_000 + "a", ":6: nested more than 8 levels"),
        ("32", "32" + " " * MOST_BYTES, " is larger than 1 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(read, old, new, message):
    with pytest.raises(AutotuneError) as error:
        read(CLEAN.replace(old, new))
    assert str(error.value).startswith("jobs.toml")
    assert message in str(error.value)


def test_a_value_in_another_encoding_is_refused(read):
    with pytest.raises(AutotuneError, match=r"jobs.toml:4: .* not UTF-8"):
        read(CLEAN.replace('"resnet"', '"café"').encode("cp1252"))


def test_the_example_reads():
    file = read_jobs(Path(__file__).parents[1] / "examples/nightly/jobs.toml")
    assert all(":" in source or (file.folder / source).exists() for job in file.jobs for source in job.sources)
