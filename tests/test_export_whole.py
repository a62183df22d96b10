"""`autotune export --whole`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import CPU, assert_right, normal
from onnx_models import Model, by_onnx_runtime
from recorded_launchers import EXAMPLE, check_example
from test_export import at, in_scratch_folder, needs_nvcc, run_with_pyopencl  # noqa: F401 - a fixture

import autotune
from autotune.cli import main
from autotune.jobs.export import whole
from autotune.runtime.targets import open_device, resolve

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

ODD = "x\\\n#error ??/"


def layers():
    m = Model(**{ODD: ("the rows", 24)})
    y = ODD
    for _ in range(2):
        y = m.Relu(m.Add(m.MatMul(y, m.rng.normal(size=(24, 24))), m.rng.normal(size=24)))
    onnx.save(model := m.finish(y), "2 layers.onnx")
    return model


def attending():
    """Its attention reads the thirds of one projection, through tensor maps that start within a buffer."""
    m = Model(**{ODD: ("the batch", 256, 128)})
    y = m.Add(m.MatMul(ODD, m.rng.normal(size=(128, 384)) / 12), m.rng.normal(size=384))
    q, k, v = (m.Reshape(each, [0, 256, 2, 64]) for each in m.Split(y, [128] * 3, axis=2, outputs=3))
    scores = m.MatMul(m.Transpose(q, perm=[0, 2, 1, 3]), m.Transpose(k, perm=[0, 2, 3, 1]))
    y = m.MatMul(m.Softmax(m.Div(scores, 8.0)), m.Transpose(v, perm=[0, 2, 1, 3]))
    onnx.save(m.finish(m.Reshape(m.Transpose(y, perm=[0, 2, 1, 3]), [0, 256, 128])), "net.onnx")
    options = ["--shape", "32x256x128", "--dtype", "float16", "--target", "cuda", "--name", "network", "-o", "out"]
    assert main(["export", "net.onnx", "--whole", *options]) == 0
    return autotune.load_model("net.onnx", "cuda", {ODD: (32, 256, 128)}, "float16")


def test_an_opencl_network_runs_from_its_json_and_its_weights():
    model = layers()
    assert main(["export", "2 layers.onnx", "--whole", "--shape", "1..9x24", "--target", CPU, "-o", "out"]) == 0
    description, weights = json.loads(Path("out/model_2_layers.json").read_text()), Path("out/model_2_layers.weights")
    assert (description["version"], description["weights"]["nbytes"]) == (4, weights.stat().st_size)
    assert len(list(Path("out").glob("*.cl"))) < len(description["prepare"] + description["run"])
    [given] = (each for each in description["buffers"] if each["role"] == "input")
    assert (given["port"], given["shape"]) == (ODD, ["size_the_rows", 24])
    data, x = weights.read_bytes(), normal(7, 24)
    inputs = {b["name"]: data[b["offset"] :][: b["nbytes"]] for b in description["buffers"] if b["role"] == "constant"}
    open_device(resolve(CPU))
    output = run_with_pyopencl(at(description, {"the_rows": 7}), inputs | {given["name"]: x.tobytes()})
    assert_right(np.frombuffer(output, np.float32).reshape(7, 24), by_onnx_runtime(model, x)[0])


@needs_nvcc
def test_the_example_launches_what_the_python_network_does(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_target

    with recorded_target(monkeypatch):
        program = check_example(attending())
    assert any(getattr(each, "start", 0) for launch in program.run for each in launch.arguments)
    whole_file = Path("out/network.weights").read_bytes()
    for contents, message in (
        (whole_file[:-1], "wrong length"),
        (whole_file.replace(b"layout ", b"layout_"), "another"),
    ):
        Path("other.weights").write_bytes(contents)
        done = subprocess.run(["./run", "other.weights"], capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr


@pytest.mark.gpu
@needs_nvcc
def test_the_example_gives_the_python_networks_result():
    network, x = attending(), normal(32, 256, 128, dtype="float16")
    options = json.loads(Path("out/network.json").read_text())["compile_options"]
    subprocess.run(["nvcc", *options, "-I", "out", EXAMPLE, "out/network.cu", "-o", "run"], check=True)
    x.tofile("x")
    subprocess.run(["./run", "out/network.weights", "x", "y"], check=True)
    assert_right(np.fromfile("y", np.float16), network(x)[0].ravel(), "float16")


def test_an_absent_card_serves_and_a_failed_export_changes_nothing(monkeypatch, capsys):
    def full(*_):
        yield b"begun"
        raise OSError(28, "No space left on device")

    layers()
    command = ["export", "2 layers.onnx", "--whole", "--device", "h100", "--target", "cuda", "--name", "n", "-o", "out"]
    for _ in range(2):  # it replaces its own files
        assert main([*command, "--shape", "3x24"]) == 0
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert before.keys() == {"n.h", "n.cu", "n.json", "n.weights"}
    monkeypatch.setattr(whole, "_weights", full)
    assert main([*command, "--shape", "4x24"]) == 2
    assert "cannot write out/n.weights: No space left" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize("sources", [["dense:m=1,n=1,k=1"], ["a.onnx", "b.onnx"]])
def test_it_takes_one_model(sources, capsys):
    assert main(["export", *sources, "--whole", "-o", "out"]) == 2
    assert "--whole takes one SOURCE" in capsys.readouterr().err
