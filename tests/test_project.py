"""The docs, the examples, the installed package and the layering."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import chart
import pytest

from autotune.logs.files import read_logs

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "jobs",
    "networks",
    "search",
    "ops",
    "dispatch",
    "logs",
    "templates",
    "schedule",
    "codegen",
    "operators",
    "language",
    "measure",
    "execute",
    "runtime",
    "spec",
]


def links_of(page):
    """Each file, and any heading in it."""
    targets = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, anchor in targets]


def anchors_of(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in links_of(page):
            assert path.exists() and (not anchor or anchor in anchors_of(path)), (page.name, path.name, anchor)


@pytest.mark.parametrize(("index", "pattern"), [("README.md", "docs/*.md"), ("examples/README.md", "examples/*.py")])
def test_each_page_and_example_is_listed(index, pattern):
    assert set(map(Path.resolve, ROOT.glob(pattern))) <= {path for path, _ in links_of(ROOT / index)}


def test_the_chart_has_the_published_figures():
    drawn = re.findall(r">(\d+\.\d\d)</text>", (ROOT / "docs/speed.svg").read_text())
    published = [f"{ratio:.2f}" for ratios in chart.panels().values() for ratio in ratios.values()]
    assert drawn == published, "run python benchmarks/chart.py"


def test_the_record_in_the_docs_reads(tmp_path):
    [record] = re.findall("```json\n(.*?)```", (ROOT / "docs/logs.md").read_text(), re.S)
    (tmp_path / "a.log").write_text(record)
    assert len(list(read_logs([tmp_path / "a.log"]))) == 1


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    if example.name == "demo.py":
        pytest.skip("it runs from the wheel")
    if 'target="cuda"' in example.read_text():
        pytest.skip("it runs with the GPU tests")
    if "from transformers" in example.read_text():
        pytest.skip("it takes minutes: benchmarks/torch_models.py and published_models.py check such models")
    if "import torch" in example.read_text():
        pytest.importorskip("torch")
    if "huggingface_hub" in example.read_text():
        pytest.skip("it downloads real weights, and takes a minute")
    done = subprocess.run([sys.executable, example, "--trials", "1"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "matches" in done.stdout


def test_a_wheel_runs_the_main_job_from_another_folder(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests", "benchmarks")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    packaged = {path.relative_to(site / "autotune") for path in (site / "autotune").rglob("*.py")}
    assert packaged == {path.relative_to(ROOT / "autotune") for path in (ROOT / "autotune").rglob("*.py")} | {
        path.relative_to(ROOT) for folder in ("templates", "tuning_logs") for path in (ROOT / folder).glob("*.py")
    }
    assert not (site / "templates").exists()
    script = f"""if True:
        import runpy, sys
        sys.path.insert(0, {str(site)!r})
        sys.argv[1:] = ["--trials", "1"]
        runpy.run_path({str(ROOT / "examples/demo.py")!r}, run_name="__main__")
        print(sys.modules["autotune.templates.dense"].__file__)"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert str(site) in printed and printed.count("matches") == 2


@pytest.fixture(scope="module")
def imports():
    """What each module imports of ours, within functions too, and the `__init__.py` that it runs on the way."""
    paths = {}
    for path in [*(ROOT / "autotune").glob("*/**/*.py"), *(ROOT / "templates").glob("*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        paths[tuple(part for part in parts if part not in ("autotune", "__init__"))] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                top, *name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                found = [tuple(name[:end]) for end in range(1, len(name) + 1) if tuple(name[:end]) in paths]
                if top == "autotune" and found:
                    graph[module] |= {found[-1], *(each for each in found if each != module[: len(each)])}
    return graph


def test_a_package_imports_only_those_below_it(imports):
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert [(module, other) for module, other in pairs if LAYERS.index(other[0]) < LAYERS.index(module[0])] == []


def test_no_modules_import_each_other_in_a_ring(imports):
    assert set(TopologicalSorter(imports).static_order()) == set(imports)  # a CycleError names the ring


def test_using_operators_imports_no_heavy_library():
    script = "import sys, autotune; autotune.explain('dense:m=1,n=1,k=1');"
    script += "autotune.tune; print({'xgboost', 'torch', 'cupy', 'ml_dtypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "set()\n"
