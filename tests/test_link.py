"""One program of many, and the executor that keeps its memory."""

import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from helpers import CPU, assert_right, normal, space_of
from onnx_models import Model, by_onnx_runtime

import autotune
from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.execute.link import Step, Steps, link
from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Problem
from autotune.measure.remote import wire
from autotune.networks.definitions import writes
from autotune.networks.ends import ends_of
from autotune.networks.graph import Graph, Value
from autotune.networks.lowering import lower
from autotune.runtime.base import as_bytes
from autotune.runtime.targets import open_device, resolve
from autotune.spec.program import Buffer, Launch, Program, TensorMap
from autotune.spec.sizes import between

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
TARGETS = [CPU, pytest.param("cuda", marks=pytest.mark.gpu)]


def tile(buffer):
    return TensorMap(buffer, "float16", (8, 4), (16,), (8, 4), 0)


LAYER = Program(
    (
        Buffer("x", 64, "input"),
        Buffer("w", 32, "constant"),
        Buffer("out", 64, "output"),
        Buffer("panels", 48, "packed"),
        Buffer("parts", 128, "scratch"),
    ),
    (Launch("pack", "", ("w", "panels"), (1,), (1,)),),
    (
        Launch("multiply", "", (tile("x"), "panels", "parts"), (1,), (1,), dependent=True),
        Launch("add", "", ("parts", "out"), (1,), (1,), dependent=True),
    ),
)


def chain(*weights):
    """Each layer reads the one before. Buffers 10 and 11 are constants."""
    layers = [Step("layer", (position, w), (position + 1,)) for position, w in enumerate(weights)]
    return Steps([0], [len(weights)], {10: None, 11: None}, layers)


def test_equal_packings_exist_once_and_scratch_is_shared():
    program = link(chain(10, 11, 10), {"layer": LAYER})
    packed = [buffer.name for buffer in program.with_role("packed")]
    assert [each.arguments for each in program.prepare] == [("constant0", packed[0]), ("constant1", packed[1])]
    assert [each.arguments for each in program.run] == [
        (tile("input0"), packed[0], "scratch1"),
        ("scratch1", "scratch0"),
        (tile("scratch0"), packed[1], "scratch2"),
        ("scratch2", "scratch1"),
        (tile("scratch1"), packed[0], "scratch2"),
        ("scratch2", "output0"),
    ]
    assert all(launch.dependent for launch in program.run)
    assert [buffer.nbytes for buffer in program.with_role("scratch")] == [64, 128, 128]


def test_other_packings_of_one_constant_stay_apart():
    other = replace(LAYER, prepare=(replace(LAYER.prepare[0], source="another layout"),))
    steps = Steps([0], [2], {10: None}, [Step("a", (0, 10), (1,)), Step("b", (1, 10), (2,))])
    program = link(steps, {"a": LAYER, "b": other})
    assert [len(program.with_role(role)) for role in ("constant", "packed")] == [1, 2]


def test_weights_that_are_computed_are_packed_at_every_call():
    program = link(chain(10, 1), {"layer": LAYER})
    assert [launch.name for launch in program.run] == ["multiply", "add", "pack", "multiply", "add"]
    assert len(program.prepare) == len(program.with_role("packed")) == 1


def test_a_kernel_is_loaded_once_and_a_packed_constant_does_not_stay(monkeypatch):
    device, x, w = open_device(resolve(CPU)), normal(32, 32), normal(32, 32, seed=1, scale=0.2)
    layer = space_of("dense:m=32,n=32,k=32,weight=constant", device.info).default.plan.program()
    assert layer.prepare
    loads, alive, load, allocate = [], weakref.WeakSet(), device.load, device.allocate
    monkeypatch.setattr(device, "load", lambda launch, binary: loads.append(launch) or load(launch, binary))
    sizes = []
    monkeypatch.setattr(device, "allocate", lambda n: sizes.append(n) or alive.add(memory := allocate(n)) or memory)
    program = link(chain(10, 11, 10), {"layer": layer})
    executor = Executor(device, program, constants=[lambda: w, lambda: w.T])
    assert len(loads) == len(layer.launches)
    assert len(alive) == len(program.with_role("packed", "scratch")) == len(sizes) - 1  # both weights pass through one
    assert_right(executor.run(kind_of(x), x, [x], x.shape, None), x @ w.T @ w @ w.T)


@pytest.mark.parametrize("target", TARGETS)
def test_a_network_is_a_program_that_the_measurer_checks_and_times(target):
    m, x = Model(x=(1, 8, 6, 6)), normal(1, 8, 6, 6)
    y = m.Relu(m.conv("x", 8, 8, 3))
    model = m.finish(m.Relu(m.conv(y, 8, 8, 3)), m.GlobalAveragePool(y))
    network, want = autotune.load_model(model, target), by_onnx_runtime(model, x)
    for got, expected in zip(network(x), want, strict=True):
        assert_right(got, expected)
    program = wire.decode(wire.encode(wire.Trials("key", [network.program], 1.0)), wire.Trials).programs[0]
    arrays = [x, *(make() for make in network._steps.constants.values())]
    names = [buffer.name for buffer in program.with_role("input", "constant")]
    inputs = {name: as_bytes(array).data for name, array in zip(names, arrays, strict=True)}
    problem = Problem(inputs, np.concatenate([*map(as_bytes, want)]).data, "float32", 5e-5, (("float32", 8),))
    with closing(LocalMeasurer(resolve(target), timeout=60)) as measurer:
        trials = measurer.submit(problem, [program, replace(program, run=program.run[1:])])
        right, broken = (trial.result() for trial in trials)
    assert (right.status, broken.status) == ("ok", "wrong_result") and right.median > 0


def test_on_cuda_a_call_is_one_graph_unless_the_caller_captures(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_device

    device, calls = recorded_device(monkeypatch)
    executor = Executor(device, link(chain(10, 10), {"layer": LAYER}), constants=[lambda: np.zeros(32, "uint8")] * 2)
    [(_, _, _, packed)] = calls
    executor.launch({"input0": 1024, "output0": 2048}, 7)
    [graph] = [call[2] for call in calls if call[1] == "graph"]
    (_, x, _, first), (_, _, middle), (_, _, _, second), (_, _, y) = graph

    def kernels(x, y):
        layers = ((x, first, middle), (middle, second, y))
        return [call for x, parts, y in layers for call in (("multiply", x, packed, parts), ("add", parts, y))]

    assert graph == kernels(x, y) and len({x, y, middle, first, packed}) == 5
    replay = [("wait",), ("copy", x, 1024, 64), ("graph", graph), ("copy", 2048, y, 64), ("record",)]
    assert calls[1:] == [*((7, *call) for call in replay), (device.stream, "wait")]
    driver.cuStreamBeginCapture(7, None)
    executor.launch({"input0": 1024, "output0": 2048}, 7)
    assert driver.cuStreamEndCapture(7)[1] == [(7, *call) for call in kernels(1024, 2048)]


def ranged_chain():
    """Two layers with a variable of their own, at the network's `rows` and at twice that."""
    m, rows = between("m", 1, 200), between("rows", 1, 100)
    buffers = (Buffer("x", 16, "input"), Buffer("w", 32, "constant"), Buffer("out", 16 * m, "output"))
    kernels = (
        Launch(name, "", ("x", "w", "out"), (blocks,), (1,), scalars=(m,))
        for name, blocks in (("any", m), ("even", 1 - m % 2))
    )
    layers = [Step("layer", (at, 10), (at + 1,), (("m", rows * (at + 1)),)) for at in range(2)]
    return link(Steps([0], [2], {10: None}, layers), {"layer": Program(buffers, (), tuple(kernels))})


def test_a_range_is_planned_for_its_largest_sizes():
    program = ranged_chain().at({"rows": 3})
    assert [(each.name, *each.grid, *each.scalars) for each in program.run] == [
        ("any", 3, 3),
        ("any", 6, 6),
        ("even", 1, 6),
    ]
    assert [(each.role, each.nbytes) for each in program.buffers] == [
        ("input", 16),
        ("constant", 32),
        ("output", 96),
        ("scratch", 1600),
    ]


def test_on_cuda_sizes_that_keep_coming_get_a_graph_each(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_device

    from autotune.runtime.cuda_graph import MOST_GRAPHS

    (device, calls), destroyed = recorded_device(monkeypatch), []
    monkeypatch.setattr(driver, "cuGraphExecDestroy", destroyed.append)
    executor = Executor(device, ranged_chain(), constants=[lambda: np.zeros(32, "uint8")])

    def call(rows):
        calls.clear()
        executor.at({"rows": rows}).launch({"input0": 1024, "output0": 2048}, 7)
        assert [each[1] for each in (calls[0], *calls[-2:])] == ["wait", "record", "wait"]
        return [each[1:] for each in calls[1:-2]]

    first = call(3)
    assert [each[0] for each in first] == ["any", "any", "even"] and (first[0][1], first[-1][-1]) == (1024, 2048)
    assert [each[0] for each in call(4)] == ["any", "even"] * 2 and call(3) == first
    (_, x, _, read), (_, graph), (_, _, y, written) = call(3)
    assert graph == [tuple({1024: x, 2048: y}.get(word, word) for word in each) for each in first]
    assert (read, written) == (16, 96) and call(3)[1][1] is graph
    for rows in range(10, 10 + MOST_GRAPHS):
        assert [call(rows)[1][0] == "graph" for _ in range(3)] == [False, False, True]
    assert destroyed == [graph] and call(3) == first


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_cache_that_is_written_in_place_skips_its_old_rows(target, in_place):
    graph, cache, at, rows = Graph(), normal(2, 9, 16), np.array([7, 2]), normal(2, 2, 16, seed=1)
    graph.inputs = {str(n): Value(each.shape, each.dtype.name) for n, each in enumerate((cache, at, rows))}
    graph.outputs = [writes.put(graph, *graph.inputs.values(), axis=1)]
    steps, device = lower(graph), open_device(resolve(target))
    program = link(steps, {each.task: space_of(each.task, device.info).default.plan.program() for each in steps.steps})
    assert "addresses_differ" in program.run[-1].source
    with device.current():
        memory = ends_of(program, device, [cache, at, rows])
        handles = {name: memory["input0" if in_place and name == "output0" else name].handle for name in memory}
        executor = Executor(device, program, constants=[])
        executor.launch(handles, device.stream)
        got = device.download(handles["output0"], cache.nbytes).view("float32")
    cache[:, at] = rows
    np.testing.assert_array_equal(got, cache.ravel())
