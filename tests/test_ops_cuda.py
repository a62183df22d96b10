"""Operators on device arrays: streams, graphs and aliasing."""

import gc
import threading

import numpy as np
import pytest
from helpers import assert_right, normal, numpy_conv, numpy_dense, random_configs, record_of

import autotune
from autotune import ops
from autotune.execute import executor
from autotune.logs.files import write_log
from autotune.ops import products
from autotune.runtime.targets import describe, resolve

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["torch", "cupy"])
def to_device(request):
    library = pytest.importorskip(request.param)
    return library.asarray if request.param == "cupy" else lambda array: library.from_numpy(array).cuda()


def to_host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


def use_config(tmp_path, workload, pattern, **fixed):
    candidates = random_configs(workload, describe(resolve("cuda")), pattern, 1, **fixed)
    if not candidates:
        pytest.skip("this card has no such kernel")
    write_log(tmp_path / "one.log", [record_of(str(autotune.Task.parse(workload)), candidates[0])])
    autotune.use_logs(tmp_path / "one.log")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_fused_conv(to_device, dtype):
    x, w = normal(2, 15, 14, 64, dtype=dtype), normal(72, 3, 3, 64, dtype=dtype, scale=1 / 24)
    bias, z = normal(72, dtype=dtype), normal(2, 15, 14, 72, dtype=dtype)
    want = np.maximum(numpy_conv(x, w, pad=(1, 1, 1, 1)) + bias + z, 0)
    dx, dw, dbias, dz = map(to_device, (x, w, bias, z))
    for weights in (dw, autotune.constant(dw)):
        y = ops.conv2d(dx, weights, bias=dbias, pad=1, residual=dz, post="relu")
        assert type(y) is type(dx)
        assert_right(to_host(y), want, dtype)
    assert ops.conv2d(dx, dw, bias=dbias, pad=1, residual=dz, post="relu", out=dz) is dz
    assert_right(to_host(dz), want, dtype)
    assert_right(ops.conv2d(x, w, bias=bias, pad=1, residual=z, post="relu", target="cuda"), want, dtype)


def test_misaligned_transposed_and_overlapping_arrays(to_device):
    flat, w = normal(1 + 128 * 128, dtype="float16"), normal(128, 128, dtype="float16", scale=0.1)
    x = flat[1:].reshape(128, 128)
    dx = to_device(flat)[1:].reshape(128, 128)
    assert_right(to_host(ops.dense(dx, to_device(w).T)), numpy_dense(x, w.T), "float16")
    dx = to_device(x.copy())
    assert_right(to_host(ops.dense(dx, to_device(w), out=dx)), numpy_dense(x, w), "float16")


def test_contiguous(to_device):
    base = normal(6, 20, 33)
    view = to_device(base).swapaxes(0, 2)[1:, ::3]
    assert not ops.is_contiguous(view)
    np.testing.assert_array_equal(to_host(ops.contiguous(view)), base.swapaxes(0, 2)[1:, ::3])


def test_bfloat16_tensors(torch):
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in ((3, 50, 96), (3, 64, 96)))
    assert_right(to_host(ops.batch_matmul(x, w).double()), to_host(x.double() @ w.double().mT), "bfloat16")


@pytest.mark.parametrize("core", ["wgmma", "mma", "simt"])
def test_nan_stays_in_its_window(tmp_path, to_device, core):
    use_config(tmp_path, "conv2d:n=2,h=9,w=9,ci=24,co=16,kernel=3,pad=1,dtype=float16,act=relu", f"conv2d_nhwc.{core}")
    x, w = normal(2, 9, 9, 24, dtype="float16"), normal(16, 3, 3, 24, dtype="float16", scale=0.1)
    x[0, 8, 8, 0] = x[1, 4, 0, 23] = np.nan
    y = to_host(ops.conv2d(to_device(x), to_device(w), pad=1, act="relu"))
    np.testing.assert_array_equal(np.isnan(y), np.isnan(numpy_conv(x, w, pad=(1, 1, 1, 1))))


@pytest.mark.parametrize(("core", "splits"), [("wgmma", 1), ("wgmma", 2), ("mma", 4), ("simt", 4)])
def test_a_chain_of_dependent_calls_on_two_streams(tmp_path, torch, core, splits):
    fixed = {"overlap": "start"} if describe(resolve("cuda")).has_dependent_launch else {}
    use_config(tmp_path, "dense:m=96,n=512,k=512,dtype=float16,weight=constant", core, split_k=splits, **fixed)
    order = torch.randperm(512, device="cuda")
    w = autotune.constant(torch.eye(512, device="cuda").half()[order])  # exact, so any stale read shows
    results = []

    def chain():
        with torch.cuda.stream(torch.cuda.Stream()):
            y = want = torch.randn(96, 512, device="cuda").half()
            torch.cuda._sleep(20_000_000)  # lets the calls queue up, so that they overlap
            for _ in range(100):
                y = ops.dense(y, w)
            for _ in range(100):
                want = want[:, order]
            results.append(torch.equal(y, want))

    threads = [threading.Thread(target=chain) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True, True]


def test_a_graph_captured_on_a_first_call_outlives_the_caches(torch):
    x, w = torch.randn(77, 203, device="cuda").half(), torch.randn(45, 203, device="cuda").half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.dense(x, w)
    products._calls.clear()
    executor.executor_for.cache_clear()
    gc.collect()
    ops.dense(x[:3], w)  # a new kernel, which frees those that were dropped
    x.normal_()
    graph.replay()
    assert_right(to_host(y), numpy_dense(to_host(x), to_host(w)), "float16")


def test_packing_a_constant_during_capture_is_refused(torch):
    x, w = torch.randn(1, 8, 8, 16, device="cuda"), autotune.constant(torch.randn(16, 3, 3, 1, device="cuda"))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(autotune.AutotuneError, match="once before"):
        ops.conv2d(x + 1, w, groups=16)


def test_a_cupy_graph_keeps_its_scratch(tmp_path):
    cupy = pytest.importorskip("cupy")
    use_config(tmp_path, "dense:m=32,n=64,k=1024", "simt", split_k=4)
    x, w = normal(32, 1024), normal(64, 1024)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        dx, dw = cupy.asarray(x), cupy.asarray(w)
        y = ops.dense(dx, dw)
        stream.begin_capture()
        ops.dense(dx, dw, out=y)
        graph = stream.end_capture()
        bystander = cupy.zeros((4, 32, 64), "float32")
        y[...] = 0
        graph.launch()
        assert not bystander.any()
        assert_right(y.get(), numpy_dense(x, w))


def test_more_than_two_billion_elements(torch):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("too little memory")
    x = torch.randint(255, (50_000, 44_000), dtype=torch.uint8, device="cuda")
    assert torch.equal(ops.contiguous(x.T), x.T)
    x, w = torch.randn(550_000, 4096, device="cuda", dtype=torch.half), torch.randn(16, 4096, device="cuda").half()
    assert_right(to_host(ops.dense(x, w)[-100:]), numpy_dense(to_host(x[-100:]), to_host(w)), "float16")


def test_a_sticky_error_costs_one_trial():
    from contextlib import closing
    from dataclasses import replace

    from helpers import space_of

    from autotune.measure.local import LocalMeasurer
    from autotune.search.problems import random_problem

    with closing(LocalMeasurer(resolve("cuda"), timeout=20)) as measurer:
        plan = space_of("dense:m=64,n=64,k=64", measurer.device).default.plan
        good, problem = plan.program(), random_problem(plan.definition, 0)
        *others, last = good.run
        bad = replace(good, run=(*others, replace(last, source=last.source.rstrip()[:-1] + "__trap(); }")))
        assert [measurer.submit(problem, [each])[0].result().status for each in (bad, good)] == ["runtime_error", "ok"]


def test_a_dropped_constant_outlasts_another_streams_call(torch):
    x, w = torch.ones(64, 512, device="cuda"), torch.ones(512, 512, device="cuda")
    frozen = autotune.constant(w)
    ops.dense(x, frozen)
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.dense(x, frozen)
        torch.cuda._sleep(500_000_000)
        y = ops.dense(x, frozen)
    del frozen
    _reused = [torch.zeros_like(w) for _ in range(8)]
    torch.cuda.synchronize()
    assert (y == 512).all()


def test_capturing_leaves_the_shared_stream_alone():
    from autotune.runtime.cuda_driver import is_capturing
    from autotune.runtime.targets import open_device

    device, seen = open_device(resolve("cuda")), []
    with device.current():
        device.timer(lambda stream: seen.extend([is_capturing(stream), is_capturing(device.stream)]))
    assert seen == [True, False]


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [("j", "float* x", "named j"), ("k", "float* x, float* y", "has 2 parameters"), ("k", "int x", "as a pointer")],
)
def test_a_wrong_signature_is_named(name, parameters, cause):
    from autotune.runtime.targets import open_device

    launch = autotune.Source(f'extern "C" __global__ void k({parameters}) {{}}', name, 1, 1).launch(("x",))
    with (device := open_device(resolve("cuda"))).current(), pytest.raises(autotune.AutotuneError, match=cause):
        device.load(launch, device.compile(launch.source))
