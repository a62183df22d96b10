"""The examples, the installed package and the layering."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "jobs",
    "networks",
    "search",
    "ops",
    "logs",
    "templates",
    "schedule",
    "codegen",
    "language",
    "measure",
    "runtime",
    "spec",
]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    if 'target="cuda"' in example.read_text():
        pytest.skip("it runs with the GPU tests")
    if "import torch" in example.read_text():
        pytest.importorskip("torch")
    if "huggingface_hub" in example.read_text():
        pytest.importorskip("huggingface_hub")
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
    assert str(site) in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_a_package_imports_only_those_below_it():
    upward = []
    for path in [*(ROOT / "autotune").glob("*/**/*.py"), *(ROOT / "templates").glob("*.py")]:
        own = next(part for part in path.relative_to(ROOT).parts if part != "autotune")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("autotune."):
                upward += [(path.name, node.module)] * (LAYERS.index(node.module.split(".")[1]) < LAYERS.index(own))
    assert upward == []


def test_using_operators_imports_no_heavy_library():
    script = "import sys, autotune; autotune.explain('dense:m=1,n=1,k=1');"
    script += "print({'xgboost', 'torch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "set()\n"
