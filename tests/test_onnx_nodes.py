"""A sample of the onnx package's own test cases. benchmarks/onnx_nodes.py runs them all."""

import runpy
from pathlib import Path

import onnx
import pytest
from helpers import CPU
from packaging.version import Version

from autotune.networks.onnx.converters import CONVERTERS

NODES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "onnx_nodes.py"))
# Earlier releases expect a result that ONNX Runtime and PyTorch do not give.
CORRECTED_IN = {"test_resize_downsample_scales_linear_align_corners": "1.24"}
EXPANDED = ("Attention", "RMSNormalization", "RotaryEmbedding", "Softsign")
ONLY_ON_FLOAT64 = {"CumSum", "ReduceLogSumExp"}  # in some releases
NOT_OF_THEIR_OWN = {"CastLike", "Range"}  # their cases give an empty tensor, or a length, at run time
ON_THE_CPU = ("ArgMax", "AveragePool", "Conv", "Gather", "Gemm", "LayerNormalization", "Pad", "Resize", "Where")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_node_cases(target):
    """One test, since the package takes seconds to make its cases. An operator's first that passes also runs."""
    cases = [
        each for each in NODES["all_cases"]() if Version(onnx.__version__) >= Version(CORRECTED_IN.get(each.name, "0"))
    ]
    nodes = [[node.op_type for node in each.model.graph.node] for each in cases]
    for op in (*CONVERTERS, *EXPANDED):
        own = [each for each, ops in zip(cases, nodes, strict=True) if ops == [op]]
        outcomes = [(case, *NODES["outcome"](case)) for case in own[:: 1 + len(own) // 12]]
        assert not [(case.name, cause) for case, kind, cause in outcomes if kind in ("wrong", "crash")]
        passed = [case for case, kind, _ in outcomes if kind == "pass"]
        assert passed or not own or op in ONLY_ON_FLOAT64 | NOT_OF_THEIR_OWN, op
        if passed and (target != CPU or op in ON_THE_CPU):
            assert NODES["outcome"](passed[0], target) == ("pass", ""), op
