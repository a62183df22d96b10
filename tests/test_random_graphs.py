"""A few of the graphs that benchmarks/graph_sweep.py checks by the thousand."""

import pytest
from helpers import CPU
from random_graphs import check

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


def test_fused_and_unfused_graphs_match_onnx_runtime():
    for seed in range(60):
        check(seed)


@pytest.mark.parametrize("seed", [60, 61])
def test_their_kernels_do_at_a_fixed_batch_and_at_any(seed):
    check(seed, CPU)
