"""A user's workload in the place of an ONNX node."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import CPU, assert_right, normal
from onnx_models import by_the_definitions, parsed

import autotune
from autotune import WorkloadError, compute, external, scalar, tensor
from autotune.cli import main
from autotune.networks.onnx import user_operators

pytestmark = pytest.mark.filterwarnings("ignore:.*not tuned:autotune.AutotuneWarning")
SNAKE = """import autotune

@autotune.workload
def snake(n: int, alpha: float, dtype: str = "float32"):
    x = autotune.tensor("x", (n,), dtype)
    return autotune.compute((n,), lambda i: x[i] + autotune.sin(alpha * x[i]) ** 2 / alpha)

@autotune.onnx_operator("Snake", domain="local")
def convert(x, alpha):
    return snake(n=x.shape[0], alpha=alpha, dtype=x.dtype)
"""


@pytest.fixture(autouse=True)
def nothing_registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_operators, "_registered", {})


def snake_model(length="12", functions=""):
    body = "y = local.Snake<alpha = 0.7>(x) z = Neg(y)"
    return parsed(17, f"(float[{length}] x) => (float[{length}] z) {{ {body} }} {functions}")


def snaked(x):
    return -(x + np.sin(0.7 * x.astype(float)) ** 2 / 0.7)


def test_a_definition_serves_a_range_in_the_models_type():
    with pytest.raises(WorkloadError, match=r"not supported: local\.Snake"):
        autotune.load_model(snake_model(), CPU)
    exec(SNAKE, {})
    network = autotune.load_model(snake_model("n"), CPU, shapes={"x": ("1..20",)}, dtype="float16")
    assert "snake:n=1..20,alpha=0.7,dtype=float16" in map(str, network.tasks)
    for x in (normal(n, dtype="float16") for n in (3, 20)):
        assert_right(network(x)[0], snaked(x), "float16")


def test_it_comes_before_a_local_function_and_may_pass_a_standard_node_on():
    exec(SNAKE, {})
    autotune.onnx_operator("Neg", domain="ai.onnx")(lambda x: None)
    function = '<domain: "local", opset_import: ["" : 17]> Snake<alpha>(a) => (b) { b = Abs(a) }'
    assert_right(by_the_definitions(snake_model(functions=function), [x := normal(12)])[0], snaked(x))


@autotune.workload
def stepped(rows: int, columns: int):
    y, rate, step = tensor("y", (rows, columns)), scalar("rate"), tensor("step", columns, constant=True)
    moved = external((rows, columns), lambda y, rate, step: y + rate * step, y, rate, step, updates=y)
    return external(rows, lambda y: (y > 0).sum(1), y, dtype="int32"), moved


@autotune.template(stepped, target="opencl")
def by_rows(task, knobs):
    text = """__kernel void rows(__global float* y, float rate, __global const float* step, __global int* positive) {
      const int i = get_global_id(0);
      positive[i] = 0;
      for (int j = 0; j < N; ++j) positive[i] += y[i * N + j] > 0, y[i * N + j] += rate * step[j];
    }"""
    return autotune.Source(text, "rows", task.rows, 1, {"N": task.columns})


def test_a_hand_written_kernel_with_a_scalar_an_update_and_two_outputs():
    seen = []

    @autotune.onnx_operator("Step", domain="local")
    def convert(y, rate, absent, step, **attributes):
        seen.append((y.dtype, rate.shape, absent, attributes))
        return stepped(*y.shape)

    text = """(float[3, 5] x) => (int32[5] count, float[5, 3] y, float[5, 3] twice, float[5, 3] t) {
      t = Transpose(x)
      count, y = local.Step<mode = "a", pads = [1, 2]>(t, half, , step)
      unused, twice = local.Step(y, two, , step)
    }"""
    x, step = normal(3, 5), normal(3)
    model = parsed(17, text, half=np.float32(0.5), two=np.float32([2]), step=step)
    network = autotune.load_model(model, CPU)
    assert seen == [("float32", (), None, {"mode": "a", "pads": (1, 2)}), ("float32", (1,), None, {})]
    assert network.tasks.counts[stepped(5, 3)] == 2
    for results in (network(x), network(x), by_the_definitions(model, [x])):
        for got, want in zip(results, ((x > 0).sum(0), x.T + step / 2, x.T + 2.5 * step, x.T), strict=True):
            assert_right(got, want)


@autotune.workload
def misfit(n: int = 12, length: int = 12, dtype: str = "float32", result: str = "float32", more: bool = False):
    x = tensor("x", n, dtype)
    factor = scalar("factor") if more else 2
    return compute(length, lambda i: factor * x[0], dtype=result)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x: misfit(), "its converter raised TypeError: .*alpha"),
        (lambda x, alpha: 1 / 0, "its converter raised ZeroDivisionError"),
        (lambda x, alpha: x, "must return a task, not NodeInput"),
        (lambda x, alpha: misfit(more=True), "has 2 inputs and 1 outputs, and the node has 1 and 1"),
        (lambda x, alpha: misfit(n=11), r"takes x in shape \(11\), and the node gives \(12\)"),
        (lambda x, alpha: misfit(dtype="float16"), "takes x as float16, and the node gives float32"),
        (lambda x, alpha: misfit(length=6), r"gives shape \(6\), but y has \(12\)"),
        (lambda x, alpha: misfit(result="int32"), "gives int32, but y is float32"),
        (lambda x, alpha: misfit(length="1..12"), "the range of length must be the length of an axis"),
    ],
)
def test_a_task_that_does_not_fit_names_the_node(convert, cause):
    autotune.onnx_operator("Snake", "local")(convert)
    with pytest.raises(WorkloadError, match=f"Snake node number 0 is not valid here: .*{cause}"):
        autotune.load_model(parsed(17, "(float[12] x) => (float[12] y) { y = local.Snake<alpha = 1.0>(x) }"), CPU)


def test_a_scalar_must_be_a_constant():
    autotune.onnx_operator("Scale", "local")(lambda x, factor: misfit(more=True))
    with pytest.raises(WorkloadError, match="whose scalar factor is not a constant"):
        autotune.load_model(parsed(17, "(float[12] x, float a) => (float[12] y) { y = local.Scale(x, a) }"), CPU)


def test_the_commands_import_it(capsys, monkeypatch):
    monkeypatch.setattr("autotune.jobs.side_by_side._SPIN_SECONDS", 0)
    Path("lab.py").write_text(SNAKE)
    onnx.save(snake_model(), "model.onnx")
    assert main(["bench", "model.onnx", "--import", "lab.py", "--target", CPU, "--whole", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)[0]["fallback"] > 0 and "no vendor time for model.onnx" in err
    assert main(["tasks", "model.onnx", "--import", "lab.py"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == "snake:n=12,alpha=0.7"
