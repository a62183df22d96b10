"""The built-in definitions against other implementations: a wrong one would agree with its own kernels."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from helpers import DEPTHWISE, H100, NUMPY_ACTIVATIONS, PRODUCTS, WINOGRAD, assert_right, numpy_dense, space_of

from autotune import Task
from autotune.jobs.cpu_peers import onnx_result
from autotune.language import reference
from autotune.language.reference import evaluate
from autotune.operators import winograd


def inputs_and_result(workload):
    definition = Task.parse(workload).definition
    inputs = definition.random_inputs(0)
    return inputs, evaluate(definition.output, inputs).reshape(definition.shape_of(definition.output))


@pytest.mark.parametrize("workload", PRODUCTS + DEPTHWISE + WINOGRAD[1:4])
def test_against_onnx_runtime(workload):
    pytest.importorskip("onnxruntime")
    inputs, result = inputs_and_result(workload)
    assert_right(onnx_result(Task.parse(workload), inputs), result)


@pytest.mark.parametrize("workload", [each for each in PRODUCTS + DEPTHWISE if each.startswith("conv2d")])
def test_against_pytorch(workload):
    torch = pytest.importorskip("torch")
    from autotune.jobs.torch_peers import _conv_ways

    inputs, result = inputs_and_result(workload)
    tensors = {name: torch.from_numpy(array).double() for name, array in inputs.items()}
    tensors = {name: t.permute(0, 3, 1, 2) if t.ndim == 4 else t for name, t in tensors.items()}
    theirs = _conv_ways(Task.parse(workload))["cudnn-separate"](tensors)
    np.testing.assert_allclose(result, theirs.permute(0, 2, 3, 1).numpy(), atol=1e-10)


@pytest.mark.parametrize("act", NUMPY_ACTIVATIONS)
def test_the_tail_in_float64(act):
    inputs, result = inputs_and_result(f"dense:m=30,n=40,k=5,bias=true,act={act},residual=mul,post=silu")
    y = NUMPY_ACTIVATIONS[act](numpy_dense(inputs["x"], inputs["w"]) + inputs["bias"]) * inputs["residual"]
    np.testing.assert_allclose(result, NUMPY_ACTIVATIONS["silu"](y), atol=1e-10)


def test_chunks_do_not_change_the_result(monkeypatch):
    _, whole = inputs_and_result(PRODUCTS[9])
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 5000)
    np.testing.assert_allclose(inputs_and_result(PRODUCTS[9])[1], whole, atol=1e-12)


def test_a_permuted_copy():
    definition = Task.parse("contiguous:shape=3x4x5,perm=2x0x1,dtype=int32").definition
    source = np.arange(60, dtype=np.uint32)
    np.testing.assert_array_equal(
        evaluate(definition.output, {"x": source}).ravel(), source.reshape(3, 4, 5).transpose(2, 0, 1).ravel()
    )


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_matrices_are_exact(tile):
    inputs, weights, outputs = winograd.transforms(tile)
    for y, tap, x in itertools.product(range(tile), range(3), range(tile + 2)):
        coefficient = sum(outputs[y][e] * weights[e][tap] * inputs[e][x] for e in range(tile + 2))
        assert isinstance(coefficient, Fraction)
        assert coefficient == (x == y + tap)


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_as_definitions_is_the_convolution(tile):
    inputs, result = inputs_and_result(WINOGRAD[3])
    stages = winograd.stages(Task.parse(WINOGRAD[3]), tile, "float32")
    np.testing.assert_allclose(evaluate(stages.output, inputs).reshape(result.shape), result, atol=1e-10)


def test_winograd_is_offered_only_where_it_is_accurate_and_applies():
    def tiles(ending, core):
        space = space_of(f"conv2d:n=1,h=16,w=16,ci=64,co=64,{ending}", H100, f"conv2d_winograd.{core}")
        return {candidate.knobs["tile"] for candidate in space.suggestions}

    assert tiles("kernel=3", "simt") == tiles("kernel=3,dtype=float16", "simt") == {2, 4}
    assert tiles("kernel=3,dtype=float16", "wgmma") == tiles("kernel=3,dtype=bfloat16", "mma") == {2}
    assert tiles("kernel=5,pad=2", "simt") == tiles("kernel=3,stride=2", "simt") == set()
