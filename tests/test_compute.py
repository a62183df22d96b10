"""Definitions that a workload spells out, which networks use for what has no operator."""

import numpy as np
import pytest
from helpers import CPU, normal

from autotune import Task, WorkloadError
from autotune.language.expr import Axis, Reduce, call
from autotune.networks.graph import Graph, Value
from autotune.networks.network import Network
from autotune.runtime.targets import resolve
from autotune.spec.sizes import between


def test_a_lookup_is_spelled_as_documented():
    graph = Graph()
    ids = graph.inputs["ids"] = Value((8,), "int64")
    rows = normal(100, 16)
    graph.outputs = [graph.compute([Value.of(rows), ids], (8, 16), "float32", lambda x, at, i, j: x[at[i], j])]
    network = Network(graph, ["out"], resolve(CPU))
    assert network.tasks == [
        Task.parse("net.compute:rank=2,tensor=8/axis/16/axis/100/16/float32:2/8/int64:1/i0/x1/i1/x0")
    ]
    np.testing.assert_array_equal(network(np.arange(8) * 9)[0], rows[:72:9])


def test_sizes_types_and_reductions_survive_the_spelling():
    graph, n = Graph(), between("n", 2, 40, 2)
    x = graph.inputs["x"] = Value((n, 5), "float32")

    def element(x, c, i):
        j = Axis(n)
        own = x[j, c] * 2
        return Reduce(call("where", (j <= i) & (own > 0) & (own < 3), 1, 0), (j,)) + (n + 3) // 4 * n

    graph.outputs = [graph.compute([x], (5, n), "int32", element)]
    network = Network(graph, ["out"], resolve(CPU))
    for size in (2, 18):
        data = normal(size, 5)
        np.testing.assert_array_equal(
            network(data)[0], ((data > 0) & (data < 1.5)).cumsum(0).T + (size + 3) // 4 * size
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4/axis/add", "before its arguments"),
        ("4/axis/i1", "not declared"),
        ("0/axis/1", "at least one"),
        ("4/axis/i0/0.5/floordiv", "whole numbers"),
        ("1", "axes"),
    ],
)
def test_a_bad_spelling_is_refused(text, message):
    with pytest.raises(WorkloadError, match=message):
        Task.parse(f"net.compute:rank=1,tensor={text}")
