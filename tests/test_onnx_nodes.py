"""The onnx package's own test cases, for every operator that is supported."""

import importlib
import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from helpers import CPU
from onnx import numpy_helper
from onnx_models import by_the_definitions
from packaging.version import Version

import autotune
from autotune.networks.onnx.converters import CONVERTERS

# The limits that docs/networks.md states. Any other refusal fails.
LIMITS = (
    r" (on|to) (u?int|bool|float[468])|on an empty tensor|is empty|in 3 dimensions|in training mode|further outputs"
    r"|cubic|antialiasing|tf_crop_and_resize|of unknown shape"
)
# Earlier releases expect a result that ONNX Runtime and PyTorch do not give.
CORRECTED_IN = {"test_resize_downsample_scales_linear_align_corners": "1.24"}
SETTINGS_ONLY = ("Dropout", "Pad", "Resize", "Upsample")  # their further inputs are attributes in all but name


@cache
def cases(op):
    cases_module = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = cases_module._NodeTestCases or cases_module.collect_testcases()
    own = (each for each in everything if [node.op_type for node in each.model.graph.node] == [op])
    return [each for each in own if Version(onnx.__version__) >= Version(CORRECTED_IN.get(each.name, "0"))]


def prepared(case):
    """Shapes and axes become constants, as they are in an exported model."""
    model, op = onnx.ModelProto.FromString(case.model.SerializeToString()), case.model.graph.node[0].op_type
    inputs, outputs = (
        [numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in side]
        for side in case.data_sets[0]
    )
    given = inputs[:1]
    for info, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        if array.dtype.kind in "iub" or op in (*SETTINGS_ONLY, "CastLike"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
        else:
            given.append(array)
    if op == "LayerNormalization":  # its other outputs are for training
        del model.graph.output[1:], outputs[1:]
    return model, given, outputs


def assert_close(case, results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
        np.testing.assert_allclose(got.astype(float), want.astype(float), case.rtol, 1e-5, err_msg=case.name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_node_cases(target):
    """One test, since the package takes seconds to make its cases. Each operator's largest also runs on the device."""
    for op in CONVERTERS:
        passed = []
        for case in cases(op):
            model, inputs, expected = prepared(case)
            try:
                assert_close(case, by_the_definitions(model, inputs), expected)
            except autotune.WorkloadError as error:
                assert re.search(LIMITS, str(error)), case.name
            else:
                passed.append(case)
        assert passed, op
        case = max(passed, key=lambda case: prepared(case)[2][0].size)
        model, inputs, expected = prepared(case)
        assert_close(case, autotune.load_model(model, target)(*inputs), expected)
