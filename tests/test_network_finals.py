"""Finalists are chosen by the time of their network."""

import pickle

import numpy as np
import onnx
import pytest
from helpers import CPU, assert_right, cpu_info, normal, random_configs, space_of
from onnx_models import Model, by_onnx_runtime

import autotune
from autotune.cli import main
from autotune.logs.files import read_logs
from autotune.networks import finals
from autotune.networks.ends import drawn
from autotune.runtime.targets import open_device, resolve
from autotune.spec.errors import AutotuneWarning, DeviceMemoryError

DENSE = autotune.Task.parse("dense:m=8,n=16,k=16,weight=constant")


def two_layers():
    m = Model(x=(8, 16))
    first, second = m.rng.normal(size=(2, 16, 16)) / 4
    return m.finish(m.Softmax(m.MatMul(m.MatMul("x", first), second)))


@pytest.fixture(scope="module")
def network():
    with autotune.collect():
        return autotune.load_model(two_layers(), CPU)


def test_every_pick_of_finalists_computes_the_network(network):
    device, finalists = open_device(resolve(CPU)), {}
    for task in network.tasks:
        pattern, count = ("dense.cpu", 2) if task == DENSE else (None, 1)
        finalists[task] = [each.plan.program(True) for each in random_configs(str(task), cpu_info(), pattern, count)]
    contenders = finals.Contenders(network._steps, network.inputs, finalists, device)
    [wanted] = by_onnx_runtime(two_layers(), drawn(np.random.default_rng(0), network.inputs[0]))
    for place in range(2):
        device.fill(out := contenders.ends["output0"].handle, 0, wanted.nbytes)
        assert contenders.timer({DENSE: place})() > 0
        assert_right(device.download(out, wanted.nbytes).view("float32").reshape(8, 16), wanted)


@pytest.mark.parametrize(
    ("times", "wins", "samples"),
    [([0.9] * 12, True, 12), ([1.5] + [0.9] * 11, True, 12), ([0.9, 1.1] * 6, False, 4), ([1.0] * 12, False, 2)],
)
def test_a_finalist_must_win_all_but_one_pair(times, wins, samples):
    left = iter(times)
    assert finals._beats(left.__next__, lambda: 1.0, lambda: False) == wins
    assert len(times) - len(list(left)) == samples
    assert not finals._beats(lambda: 0.5, lambda: 1.0, lambda: True)


@pytest.fixture
def wide_finals(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autotune.search.task_search._FINALIST_MARGIN", 1e6)


def test_the_pick_in_place_stands_in_the_log_and_a_second_run_adds_nothing(wide_finals, monkeypatch):
    monkeypatch.setattr(finals, "_beats", lambda *_: True)
    onnx.save(two_layers(), "net.onnx")
    command = ["tune", "net.onnx", "--target", CPU, "--trials", "2", "--log", "my.log"]
    assert main(command) == 0
    records = [each.record for each in read_logs(["my.log"])]
    *earlier, pick = [each for each in records if each.input.task == DENSE and each.result.confirmed]
    alone = min((each for each in earlier if each.result.round == earlier[-1].result.round), key=lambda r: r.seconds)
    assert pick.config != alone.config and pick.result.round > alone.result.round
    with autotune.apply_best("my.log", strict=True):
        tuned = autotune.load_model("net.onnx", CPU)
    assert tuned.choices[DENSE].knobs == pick.config.knobs
    assert_right(tuned(x := normal(8, 16))[0], by_onnx_runtime(two_layers(), x)[0])
    assert main(command) == 0
    assert len(list(read_logs(["my.log"]))) == len(records)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_compiled_models_finalists_are_compared_in_place(freeze, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    codes = autotune.quantized(np.ones((8, 16)), 0.5, dtype="int4")
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), autotune.QuantizedLinear(codes, target=CPU))
    with torch.no_grad(), autotune.collect() as tasks:
        torch.compile(model, backend="autotune", options={"freeze": freeze, "target": CPU})(torch.randn(8, 16))
    monkeypatch.setattr(finals, "_beats", lambda challenger, *_: challenger() > 0)
    finalists = {task: [space_of(task, cpu_info()).default.plan.program(True)] * 2 for task in tasks}
    [in_place] = tasks.counts.finals
    assert len(tasks) == 2 and in_place(resolve(CPU), finalists, lambda: False) == dict.fromkeys(tasks, 1)


def test_finalists_that_do_not_fit_leave_the_winners(network, wide_finals, monkeypatch):
    def too_large(*_):
        raise DeviceMemoryError("it needs 90 GB")

    monkeypatch.setattr(finals, "Contenders", too_large)
    with autotune.collect() as tasks:
        network(normal(8, 16))
    with pytest.warns(AutotuneWarning, match="not compared within their network: it needs 90 GB"):
        assert all(each.schedule for each in autotune.tune(tasks, CPU, 2, progress=False))


def test_nothing_is_compiled_once_time_is_up(network, monkeypatch):
    finalists = {task: [space_of(task, cpu_info()).default.plan.program(True)] * 2 for task in network.tasks}
    compiled, device = [], open_device(resolve(CPU))
    monkeypatch.setattr(type(device), "compile", lambda _, source: compiled.append(source))
    [in_place] = network.tasks.counts.finals
    assert in_place(resolve(CPU), finalists, lambda: bool(compiled)) == {} and len(compiled) == 1


def test_the_tasks_of_a_network_still_pickle(network):
    assert pickle.loads(pickle.dumps(network.tasks)).counts == network.tasks.counts
