"""The operators that both front ends share, against NumPy."""

import numpy as np
import pytest
from helpers import CPU

from autotune.networks.definitions import elements, indexing, joining, positions, reductions
from autotune.networks.fusion import fuse
from autotune.networks.graph import Graph, Value
from autotune.networks.network import Network
from autotune.networks.reference import outputs_of
from autotune.runtime.targets import resolve
from autotune.spec.sizes import between

X = np.array([[7, -7, 2**40 + 1], [-3, 0, 5]])
Y = np.array([2, -2, -3])


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (lambda g, x, y: elements.whole(g, "div", x, y), np.trunc(X / Y).astype(int)),
        (lambda g, x, y: elements.whole(g, "fmod", x, y), np.fmod(X, Y)),
        (lambda g, x, y: elements.whole(g, "add", x, Value.of(np.array(2**60 + 1))), X + 2**60 + 1),
        (lambda g, x, y: elements.where(g, elements.predicate(g, "less", x, y), x, 9), np.where(X < Y, X, 9)),
        (lambda g, x, y: elements.cast(g, x, "uint8"), X.astype(np.uint8)),
        (lambda g, x, y: indexing.take(g, x, [y], 1), X[:, Y]),
        (lambda g, x, y: joining.concat(g, [y, positions.arange(g, 2, "int64", 5, -2)], 0), np.r_[Y, 5, 3]),
        (lambda g, x, y: joining.pad(g, x, (0, 2), (1, 0), value=4), np.pad(X, ((0, 1), (2, 0)), constant_values=4)),
        (lambda g, x, y: joining.tile(g, x, (2, 3)), np.tile(X, (2, 3))),
        (lambda g, x, y: positions.triangle(g, x, 1, upper=True), np.triu(X, 1)),
        (lambda g, x, y: reductions.cumsum(g, x, 1), X.cumsum(1)),
        (lambda g, x, y: reductions.reduced(g, x, [0], "max"), X.max(0, keepdims=True)),
        (lambda g, x, y: reductions.position_of(g, x, 1, "argmin"), X.argmin(1, keepdims=True)),
    ],
)
def test_whole_numbers_stay_exact(define, expected):
    graph = Graph({"x": Value(X.shape, "int64"), "y": Value(Y.shape, "int64")})
    graph.outputs = [define(graph, *graph.inputs.values())]
    fuse(graph)
    np.testing.assert_array_equal(outputs_of(graph, [X, Y])[0], expected, strict=True)


def test_a_causal_mask_with_padding_follows_the_length():
    n = between("n", 1, 40)
    graph = Graph({"mask": Value((1, n), "uint8")})
    keys = positions.arange(graph, n, "int64")
    causal = elements.predicate(graph, "less_equal", keys, graph.view(keys, lambda array: array.reshape((n, 1))))
    graph.outputs = [elements.predicate(graph, "and", causal, graph.inputs["mask"])]
    fuse(graph)
    network = Network(graph, ["out"], resolve(CPU))
    for length in (1, 19):
        mask = (np.arange(length, dtype=np.uint8) % 3)[None]
        np.testing.assert_array_equal(network(mask)[0], np.tri(length, dtype=bool) & (mask > 0), strict=True)
