"""Two layers in a row as one kernel, which a network takes where it was measured to be faster."""

from dataclasses import replace

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, as_gpu, assert_right, cpu_info, failures, normal, random_configs
from joins import logged, rivals
from onnx_models import Model, by_onnx_runtime

import autotune
from autotune import Task, WorkloadError
from autotune.logs.files import read_logs
from autotune.networks.tasks import model_tasks

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

RAGGED = "net.mlp:m=150,k=40,hidden=200,n=72,inner=a/b/add/sigmoid,epilogue=a/b/add/c/add"  # sigmoid(0) is not zero


def test_the_cores_of_opencl_are_right():
    candidates = random_configs(RAGGED, cpu_info(), "mlp.cpu", 1, split_kv=2)
    candidates += random_configs("net.mlp:m=5,k=16,hidden=70,n=32,inner=a/sigmoid", cpu_info(), "mlp", 1, lanes="depth")
    assert failures(candidates + random_configs(RAGGED, as_gpu(cpu_info()), "mlp.simt", 1, split_kv=1), CPU) == []


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize(("core", "fixed"), [("wgmma", {"store": "tma"}), ("mma", {"split_kv": 2})])
def test_the_tensor_cores_are_right(core, fixed):
    device = replace(H100, compute_units=3)
    assert emulated_failures(random_configs(f"{RAGGED},dtype=float16", device, f"mlp.{core}", 1, **fixed)) == []


def test_the_first_layer_has_no_residual():
    with pytest.raises(WorkloadError, match="inner reads the product a, and may also read its bias b"):
        Task.parse("net.mlp:m=8,k=8,hidden=8,n=8,inner=a/c/add")


def dense(m, x, k, n):
    return m.Add(m.MatMul(x, m.rng.normal(size=(k, n)) / 4), m.rng.normal(size=n))


def on_rows(rows=512, width=8):
    m = Model(x=(2, rows, width))
    return m.finish(m.Add(dense(m, m.Relu(dense(m, "x", width, 24)), 24, width), "x"))


def reshaped():
    m = Model(x=(2, 512, 8))
    hidden = m.Reshape(m.Relu(dense(m, m.Transpose("x", perm=[1, 0, 2]), 8, 24)), np.array([1024, 24]))
    return m.finish(dense(m, hidden, 24, 8))


def on_pixels(kernel=1):
    m = Model(x=(2, 8, 16, 32))
    hidden = m.Relu(m.Conv("x", m.rng.normal(size=(24, 8, 1, 1)) / 4, m.rng.normal(size=24)))
    second = m.Conv(
        hidden, m.rng.normal(size=(8, 24, kernel, kernel)) / 4, m.rng.normal(size=8), pads=[kernel // 2] * 4
    )
    return m.finish(m.Add(second, "x"))


def loaded(model, seconds, path):
    with autotune.apply_best(logged(seconds, path)):
        return autotune.load_model(model, CPU)


@pytest.mark.parametrize("make", [on_rows, reshaped, on_pixels])
def test_a_network_joins_them_where_the_logs_show_it_faster(make, tmp_path):
    seconds = dict.fromkeys(model_tasks(model := make()).counts, 1.0) | dict.fromkeys(rivals(model), 0.9)
    network = loaded(model, seconds, tmp_path / "my.log")
    assert [task.op for task in network.tasks if task.op != "contiguous"] == ["net.mlp"]
    x = normal(*network.inputs[0].shape)
    assert_right(network(x)[0], by_onnx_runtime(model, x)[0])


def test_they_stay_apart_otherwise(tmp_path):
    [whole], parts = rivals(model := on_rows()), dict.fromkeys(model_tasks(model).counts, 1.0)
    for number, seconds in enumerate((parts, parts | {whole: 2.1}, {next(iter(parts)): 1.0})):
        assert loaded(model, seconds, tmp_path / f"{number}.log").tasks == list(parts)
    assert rivals(on_rows(rows=511)) == rivals(on_rows(width=264)) == rivals(on_pixels(kernel=3)) == []


def test_tuning_a_model_measures_a_join_and_its_parts(tmp_path):
    m = Model(x=(6, 16))
    counts = model_tasks(m.finish(m.Mul(m.Relu(dense(m, "x", 16, 8)), dense(m, "x", 16, 8)))).counts
    [result] = autotune.tune(counts, CPU, 1, tmp_path / "my.log", progress=False)
    last = [each.record for each in read_logs([tmp_path / "my.log"])][-3:]  # those were timed in turns
    assert result.task.gate == "relu" and sorted(bool(each.input.task.gate) for each in last) == [False, False, True]
    assert all(each.result.confirmed for each in last)
