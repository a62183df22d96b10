"""Runs the code of docs/quantized-tools.md on tensors that are packed as those tools pack them."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import CPU, assert_right, normal, numpy_dense
from quantized_cases import codes

from autotune import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

N, K, GROUP = 16, 96, 32
X, VALUES, ZEROS = normal(2, K), codes("uint4", N, K), codes("uint4", N, K // GROUP)
SCALES = np.abs(normal(N, K // GROUP, dtype="float16")) + np.float16(0.1)
IN_ORDER = np.arange(K) // GROUP


@pytest.fixture(scope="module")
def page():
    names = {}
    for block in re.findall(
        "```python\n(.*?)```", (Path(__file__).parents[1] / "docs/quantized-tools.md").read_text(), re.S
    ):
        exec(block, names)
    return SimpleNamespace(**names)


def words(values, order=range(8)):
    """Along the last axis."""
    packed = sum(values[:, column::8].astype(np.uint32) << 4 * place for place, column in enumerate(order))
    return torch.from_numpy(packed.view(np.int32))


def assert_stands_for(weight, decoded, x=X):
    assert_right(ops.dense(x, weight, target=CPU), numpy_dense(X, decoded))


def decoded(groups):
    return (VALUES - ZEROS[:, groups].astype(float)) * SCALES[:, groups]


@pytest.mark.parametrize(("version", "offset"), [("gptq", 15), ("gptq_v2", 0)])
def test_gptq_with_act_order(page, version, offset):
    groups = np.random.default_rng(0).permutation(IN_ORDER)
    tensors = words(VALUES).T, words((ZEROS.T + offset) % 16), torch.from_numpy(SCALES.T), torch.from_numpy(groups)
    weight, order = page.from_gptq(*tensors, GROUP, version)
    assert {0, 15} <= set(ZEROS.flat)
    assert_stands_for(weight, decoded(groups), X[:, order])


def test_awq(page):
    qweight, qzeros = (words(each.T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (VALUES, ZEROS))
    assert_stands_for(page.from_awq(qweight, qzeros, torch.from_numpy(SCALES.T)), decoded(IN_ORDER))


@pytest.mark.parametrize(("dtype", "zero"), [(torch.int8, 3), (torch.float8_e4m3fn, None)])
def test_torchao_with_a_scale_for_each_row(page, dtype, zero):
    tensors = {"qdata": torch.from_numpy(VALUES).to(dtype), "scale": torch.from_numpy(SCALES[:, :1])}
    tensors |= {"zero_point": torch.full((N, 1), zero, dtype=dtype)} if zero else {}
    assert_stands_for(page.from_torchao(SimpleNamespace(**tensors)), (VALUES - float(zero or 0)) * SCALES[:, :1])


def test_tinygemm_with_its_padding(page):
    qdata = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(np.pad(VALUES, ((0, 16), (0, 32)))).int(), 1)
    pairs = torch.zeros(4, N + 16, 2, dtype=torch.bfloat16)
    pairs[:3, :N] = torch.from_numpy(np.stack([SCALES.T, normal(3, N)], -1))
    scales, offsets = pairs[IN_ORDER, :N].double().numpy().T
    weight = SimpleNamespace(shape=(N, K), block_size=[1, GROUP], qdata=qdata, scale_and_zero=pairs)
    assert_stands_for(page.from_tinygemm(weight), (VALUES - 8.0) * scales + offsets)
