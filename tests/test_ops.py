"""Operators on host and PyOpenCL arrays, with default configs on the CPU device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from helpers import (
    CPU,
    NUMPY_ACTIVATIONS,
    as_gpu,
    assert_right,
    cpu_info,
    normal,
    numpy_conv,
    numpy_dense,
    random_configs,
)

import autotune
from autotune import WorkloadError, ops
from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.runtime import opencl
from autotune.runtime.targets import open_device, resolve

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
X, W, BIAS, Z = normal(9, 20), normal(20, 20, scale=0.2), normal(20), normal(9, 20, seed=1)


@pytest.fixture(scope="module")
def queue():
    return cl.CommandQueue(cl.Context([opencl.all_devices()[resolve(CPU).number]]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_main_job(dtype):
    x, w = normal(2, 7, 9, 8, dtype=dtype), normal(20, 3, 3, 8, dtype=dtype, scale=0.1)
    bias, z = normal(20, dtype=dtype), normal(2, 7, 9, 20, dtype=dtype)
    y = ops.conv2d(x, autotune.constant(w), bias=bias, pad=1, residual=z, post="relu", target=CPU)
    assert y.dtype == x.dtype
    assert_right(y, np.maximum(numpy_conv(x, w, pad=(1, 1, 1, 1)) + bias.astype(float) + z.astype(float), 0), dtype)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"pad": (0, 0, 1, 1)}, {"pad": (0, 0, 1, 1)}),
        ({"pad": [1, 1, 0, 0]}, {"pad": (1, 1, 0, 0)}),
        ({"pad": "same", "stride": 2}, {"pad": (0, 1, 1, 1), "stride": (2, 2)}),
        ({"stride": (2, 1), "dilation": (2, 3), "groups": 2}, {"stride": (2, 1), "dilation": (2, 3), "groups": 2}),
    ],
)
def test_windows(given, meant):
    x, w = normal(1, 8, 9, 4), normal(6, 3, 3, 4 // given.get("groups", 1))
    assert_right(ops.conv2d(x, w, **given, target=CPU), numpy_conv(x, w, **meant))


def test_an_epilogue_may_be_any_formula():
    y = X.astype(float) @ W.T
    gated = autotune.build("dense:m=9,n=20,k=20,epilogue=a/b/add/tanh/c/mul/a/2/div/sub", CPU)
    assert_right(gated(X, W, BIAS, Z), np.tanh(y + BIAS) * Z - y / 2)
    assert_right(autotune.build("dense:m=9,n=20,k=20,epilogue=c/a/maximum", CPU)(X, W, Z), np.maximum(Z, y))


def test_leading_axes_and_the_whole_tail():
    x, z = normal(3, 3, 20), normal(3, 3, 20, seed=1)
    want = NUMPY_ACTIVATIONS["sigmoid"](NUMPY_ACTIVATIONS["gelu"](numpy_dense(x, W) + BIAS) * z)
    assert_right(ops.dense(x, W, BIAS, "gelu", z, combine="mul", post="sigmoid", target=CPU), want)
    assert_right(ops.dense(X[0], W, target=CPU), numpy_dense(X[0], W))
    x, w = normal(2, 3, 5, 7), normal(2, 3, 4, 7)
    assert_right(ops.batch_matmul(x, w, target=CPU), numpy_dense(x, w))


def test_a_constant_is_a_snapshot():
    w = W.copy()
    frozen = autotune.constant(w)
    w[...] = 0
    for rows in (X, X, normal(70, 20)):
        assert_right(ops.dense(rows, frozen, target=CPU), numpy_dense(rows, W))


def test_a_kernel_for_constant_weights_also_takes_changing_ones():
    kernel, x = autotune.build("dense:m=70,n=20,k=20,weight=constant,bias=true", CPU), normal(70, 20)
    for w in (W, -W):
        assert_right(kernel(x, w, bias=BIAS), numpy_dense(x, w) + BIAS)
    with pytest.raises(WorkloadError, match="takes x, w, bias"):
        kernel(x, W)
    with pytest.raises(WorkloadError, match=r"x has shape \(9, 20\)"):
        kernel(X, W, BIAS)


def test_strided_swapped_and_aliased_host_arrays():
    want = numpy_dense(X, W) + Z
    assert_right(ops.dense(X.T.copy().T, W[::-1].copy()[::-1].astype(">f4"), residual=Z, target=CPU), want)
    x, z, wide = X.copy(), Z.copy(), np.zeros((9, 40), np.float32)
    for out, given in ((z, (X, z)), (x, (x, Z)), (wide[:, ::2], (X, Z))):
        assert ops.dense(given[0], W, residual=given[1], out=out, target=CPU) is out
        assert_right(out, want)
    assert not wide[:, 1::2].any()


def test_pyopencl_arrays(queue):
    x, w, z = (cl.array.to_device(queue, array) for array in (X, W, Z))
    want = numpy_dense(X, W) + Z
    y = ops.dense(x, autotune.constant(w), residual=z)
    assert isinstance(y, cl.array.Array)
    assert_right(y.get(), want)
    shifted = cl.array.to_device(queue, np.append(np.float32(9), X))[1:].reshape(9, 20)
    assert_right(ops.dense(shifted, cl.array.to_device(queue, W.T.copy()).T, residual=z).get(), want)
    for out in (shifted, x, z):
        x.set(X)
        assert_right(ops.dense(x, w, residual=z, out=out).get(), want)
    with pytest.raises(autotune.AutotuneError, match="cuda"):
        ops.dense(x, w, target="cuda")


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x, w = torch.from_numpy(X).bfloat16(), torch.nn.Parameter(torch.from_numpy(W).bfloat16())
    with torch.no_grad():
        y = ops.dense(x, w, target=CPU)
        assert y.dtype == torch.bfloat16
        assert_right(y.double().numpy(), (x.double() @ w.double().T).numpy(), "bfloat16")
    with pytest.raises(WorkloadError, match="needs a gradient"):
        ops.dense(x, w, target=CPU)
    with pytest.raises(WorkloadError, match=r"pass x.float\(\)"):
        ops.dense(x.double(), x.double(), target=CPU)
    view = torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1)[1:]
    assert not ops.is_contiguous(view)
    assert torch.equal(ops.contiguous(view, target=CPU), view)


@pytest.mark.parametrize(
    ("gpu_style", "pattern"), [(False, "conv2d_nhwc.cpu"), (True, "conv2d_nhwc.simt"), (True, "conv2d_depthwise")]
)
def test_nan_and_infinity_go_where_numpy_puts_them(gpu_style, pattern):
    x, w = normal(2, 6, 7, 6), normal(10, 3, 3, 3)
    x[0, 5, 6, 0], x[1, 0, 0, 5], x[1, 3, 6, 2] = np.nan, np.inf, -np.inf
    want = np.maximum(numpy_conv(x, w, pad=(1, 1, 1, 1), groups=2), 0)
    workload = "conv2d:n=2,h=6,w=7,ci=6,co=10,kernel=3,pad=1,groups=2,act=relu"
    [candidate] = random_configs(workload, as_gpu(cpu_info()) if gpu_style else cpu_info(), pattern, 1)
    got = Executor(open_device(resolve(CPU)), candidate.plan.program()).run(kind_of(x), x, [x, w], want.shape, None)
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_one_kernel_on_many_threads():
    kernel = autotune.build("dense:m=9,n=20,k=20", CPU)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda scale: kernel(X * scale, W), range(1, 60)))
    for scale, y in enumerate(results, 1):
        assert_right(y, numpy_dense(X * scale, W))


def test_dimensions_of_zero():
    assert ops.dense(X[:0], W, target=CPU).shape == (0, 20)
    assert ops.dense(X, W[:0], target=CPU).shape == (9, 0)
    np.testing.assert_array_equal(
        ops.dense(X[:, :0], W[:, :0], BIAS, "relu", target=CPU), np.tile(BIAS.clip(0), (9, 1))
    )
    assert ops.conv2d(normal(0, 5, 5, 2), normal(3, 3, 3, 2), target=CPU).shape == (0, 3, 3, 3)
    assert ops.conv2d(normal(1, 0, 5, 2), normal(3, 3, 3, 2), target=CPU).shape == (1, 0, 3, 3)
    assert ops.contiguous(X[:0].T, target=CPU).shape == (20, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.dense(X.astype(float), W), r"x is float64.*pass x.astype\('float32'\)"),
        (lambda: ops.dense(X, W.astype("float16")), "x is float32, but w is float16"),
        (lambda: ops.dense(X, W[:, :5]), r"x has shape \(9, 20\) and w \(20, 5\)"),
        (lambda: ops.dense(X, W, bias=BIAS[:3]), r"bias has shape \(3,\), but \(20,\)"),
        (lambda: ops.dense(X, W, residual=BIAS), "residual has shape"),
        (lambda: ops.dense(X, W, act="rleu"), "did you mean 'relu'"),
        (lambda: ops.dense(X, W, act="relu,bias=true"), "bad value"),
        (lambda: ops.dense(X, W, residual=Z, combine="sub"), "combine must be"),
        (lambda: ops.dense(X.tolist(), W), "not list"),
        (lambda: ops.dense(X, None), "not None"),
        (lambda: ops.dense(X, W, out=np.broadcast_to(BIAS, (9, 20)), target=CPU), "read-only"),
        (lambda: ops.conv2d(normal(1, 4, 4, 3), normal(2, 3, 3, 2)), "ci / groups"),
        (lambda: ops.conv2d(normal(1, 4, 4, 3), normal(2, 3, 3, 3), stride=0), "for stride: must be at least 1"),
        (lambda: ops.conv2d(normal(1, 4, 4, 3), normal(2, 3, 3, 3), stride={1}), "neither a number"),
        (lambda: ops.contiguous(np.zeros(3, "S3"), target=CPU), "1, 2, 4, 8 or 16 bytes"),
        (lambda: ops.contiguous(np.zeros(3, object), target=CPU), "Python objects"),
    ],
)
def test_mistakes_name_their_cause(call, cause):
    with pytest.raises(WorkloadError, match=cause):
        call()


def test_an_unknown_target():
    with pytest.raises(autotune.AutotuneError, match="did you mean 'opencl'"):
        ops.dense(X, W, target="opncl")


BASE = np.arange(4 * 6 * 8).reshape(4, 6, 8)
VIEWS = {
    "permuted": BASE.astype("float32").transpose(2, 0, 1),
    "sliced": BASE.astype("int16")[1:, ::2, 1:6],
    "reversed": BASE.astype("uint8")[::-1, :, ::-3],
    "broadcast": np.broadcast_to(BASE.astype("complex128")[:, :1], (2, 4, 5, 8)),
    "dates": BASE.astype("datetime64[s]").T,
    "big-endian": BASE.astype(">i4").T,
    "0-d": np.array(2.5),
    "dense": BASE[:, None] > 7,
}


@pytest.mark.parametrize("name", VIEWS)
def test_contiguous(name):
    view = VIEWS[name]
    copy = ops.contiguous(view, target=CPU)
    np.testing.assert_array_equal(copy, view, strict=True)
    assert ops.is_contiguous(copy)
    assert not np.shares_memory(copy, view)
    assert ops.is_contiguous(view) == view.flags.c_contiguous


def test_contiguous_on_the_device_and_into_itself(queue):
    base = cl.array.to_device(queue, W)
    np.testing.assert_array_equal(ops.contiguous(base[3:, ::-2].T).get(), W[3:, ::-2].T)
    np.testing.assert_array_equal(ops.contiguous(base.T, out=base).get(), W.T)


def test_a_built_copy_checks_the_view():
    kernel = autotune.build("contiguous:shape=20x20,perm=1x0", CPU)
    with autotune.collect() as tasks:
        for view in (W.T, (-W).T):
            np.testing.assert_array_equal(kernel(view), view)
    assert tasks.counts == {kernel.task: 2} and len(kernel._layouts) == 1
    for other in (W, W, W.T[:0]):
        with pytest.raises(WorkloadError, match="the view given is"):
            kernel(other)


def test_a_cpu_uses_host_arrays_where_they_lie(monkeypatch):
    device, memory = open_device(resolve(CPU)), np.zeros(X.size + 16, "float32")
    start = -memory.ctypes.data % 64 // 4
    for skipped, copies in ((4, 0), (1, 1)):  # 16 bytes past a vector's alignment, and 4
        x, copied = memory[(start + skipped) % 16 :][: X.size].reshape(X.shape), []
        x[...], x.flags.writeable = X, False
        with monkeypatch.context() as patch:
            patch.setattr(device, "upload", lambda *given, own=device.upload, to=copied: to.append(own(*given)))
            patch.setattr(device, "download", None)
            assert_right(ops.dense(x, W, target=CPU), numpy_dense(X, W))
        assert len(copied) == copies
