"""Built kernels, `ops.einsum` and `ops.contiguous` under torch.compile."""

import numpy as np
import pytest
from helpers import CPU
from quantized_cases import weight

import autotune
from autotune import WorkloadError, axis, compute, external, ops, scalar, tensor

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
SAXPY = "__kernel void own(float a, __global const float* x, __global float* y, __global float* old) {"
SAXPY += " int i = get_global_id(0); old[i] = y[i]; y[i] += a * x[i]; }"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@autotune.workload
def traced_saxpy():
    a, x, y = scalar("a"), tensor("x", 8), tensor("y", 8)
    return external(8, lambda a, x, y: a * x + y, a, x, y, updates=y), external(8, np.copy, y)


autotune.template(traced_saxpy, target="opencl")(lambda task, knobs: autotune.Source(SAXPY, "own", 1, 8))


@autotune.workload
def traced_rows(m: int, copies: int):
    x, by, r = tensor("x", (2 * m + 1, 4)), scalar("by", "int32"), axis(4)
    return compute((m, copies), lambda i, j: autotune.sum(x[2 * i + 1, r], r) + by[()])


def whole(function, backend="aot_eager", **keywords):
    return torch.compile(function, backend=backend, fullgraph=True, **keywords)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "autotune"])
def test_an_update_reaches_the_callers_tensor_and_a_scalar_varies(backend):
    kernel = autotune.build(traced_saxpy(), CPU)

    def function(a, x, y):
        same, old = kernel(a, x * 2, y=y)
        return same + 1, old

    fast, x, y = whole(function, backend), torch.arange(8.0), torch.ones(8)
    for turn, a in enumerate((0.5, -2.0, 3.0, 0.25)):
        before = y.clone()
        with torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
            got = fast(a, x, y)
        torch.testing.assert_close((y, *got), (want := before + 2 * a * x, want + 1, before))


def test_sizes_and_whole_numbers_vary():
    kernel = autotune.build("traced_rows:m=1..9,copies=1..9", CPU)
    fast = whole(lambda x, by, copies: kernel(x, by, copies=copies).T.relu(), dynamic=True)
    for m, by, copies in ((3, 10, 2), (8, 11, 5)):
        x = torch.randn(2 * m + 1, 4)
        with torch.compiler.set_stance("default" if m == 3 else "fail_on_recompile"):
            torch.testing.assert_close(fast(x, by, copies), (x[1::2].sum(1) + by).relu().expand(copies, m))
    with pytest.raises(WorkloadError, match="length 21, outside the range"):
        fast(torch.randn(21, 4), 3, 2)


def test_weights_of_ours_and_out():
    w, bias, x, out = torch.randn(8, 16), torch.randn(8), torch.randn(3, 16), torch.empty(3, 8)
    for keys, own in (("weight=constant", autotune.constant(w)), ("weight_dtype=uint4", weight("uint4", 8, 16)[0])):
        kernel = autotune.build(f"dense:m=1..4,n=8,k=16,bias=true,{keys}", CPU)
        assert whole(lambda kernel, own, out: kernel(x, own, bias, out=out))(kernel, own, out) is out
        torch.testing.assert_close(out, kernel(x, own, bias))


def test_a_mistake_is_named_as_it_is_outside():
    kernel, x = autotune.build(traced_saxpy(), CPU), torch.ones(8)
    with pytest.raises(WorkloadError, match=r"x has shape \(4,\)"):
        whole(lambda: kernel(1.0, x[:4], x))()
    with pytest.raises(WorkloadError, match="takes a, x, y"):
        torch.compile(lambda: kernel(1.0, x), backend="eager")()


@pytest.mark.parametrize("backend", ["aot_eager", "autotune"])
def test_einsum_and_contiguous_break_no_graph(backend):
    def function(a, b):
        copy = ops.contiguous(a.T, target=CPU)
        return ops.einsum("ji,...jk", copy, b, target=CPU) + 1, copy

    a, b = torch.randn(3, 4), torch.randn(2, 4, 5)
    got = whole(function, backend, dynamic=True)(a, b)
    torch.testing.assert_close(got, (a @ b + 1, a.T))
    assert got[1].is_contiguous()
