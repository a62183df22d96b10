"""`save` and `load_network`."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from helpers import CPU, H100, assert_right, normal
from onnx_models import Model, by_onnx_runtime, parsed

import autotune
from autotune import AutotuneError, AutotuneWarning, DeviceError
from autotune.execute.workspace import Workspace
from autotune.networks import network_file
from autotune.networks.onnx import user_operators
from autotune.runtime.targets import open_device, resolve
from autotune.spec.errors import DeviceMemoryError
from autotune.spec.program import Launch

pytestmark = pytest.mark.filterwarnings("ignore:.*not tuned:autotune.AutotuneWarning")

X = normal(5, 64)
SIZE = "rows'] + __import__('os').abort() + ['"


def two_layers():
    m = Model(x=(SIZE, 64))
    hidden = m.Relu(m.Add(m.MatMul("x", m.rng.normal(size=(64, 64))), m.rng.normal(size=64)))
    return m.finish(m.Relu(m.Add(m.MatMul(hidden, m.rng.normal(size=(64, 64))), m.rng.normal(size=64))), hidden)


@pytest.fixture(scope="module")
def network():
    return autotune.load_model(two_layers(), CPU, {"x": ("5..40/5", 64)})


@pytest.fixture
def path(network, tmp_path):
    network.save(path := tmp_path / "net.safetensors")
    return path


def assert_same(got, want):
    assert len(got) == len(want) and all(map(np.array_equal, got, want))


def test_a_range_comes_back_with_only_what_its_calls_read(network, path):
    loaded = autotune.load_network(path)
    assert (loaded.inputs, loaded.outputs, loaded.ranges) == (network.inputs, network.outputs, network.ranges)
    assert (loaded.program.run, loaded.activation_bytes) == (network.program.run, network.activation_bytes)
    for x in (X, normal(40, 64)):
        assert_same(loaded(x=x), network(x))
    assert_right(loaded(X)[0], by_onnx_runtime(two_layers(), X)[0])
    with pytest.raises(autotune.WorkloadError, match=r"outside the range 5\.\.40/5"):
        loaded(X[:4])
    read = {name for launch in network.program.run for name in launch.buffers}
    weights = {each.name for each in network.program.with_role("constant", "packed")}
    assert {each.name for each in loaded.program.with_role("constant")} == weights & read != weights


def test_it_is_saved_again_over_its_own_file_and_then_serves_another_context(network, path):
    loaded, before = autotune.load_network(path), path.read_bytes()
    loaded.save(str(path))
    assert path.read_bytes() == before
    path.unlink()
    queue = cl.CommandQueue(cl.Context(open_device(resolve(CPU)).context.devices))
    assert_same([each.get() for each in loaded(cl.array.to_device(queue, X.T.copy()).T)], network(X))


@autotune.workload
def shift_all(n: int):
    x, shift = autotune.tensor("x", n, "int64"), autotune.scalar("shift", "int64")
    return autotune.compute(n, lambda i: x[i] + shift)


def test_a_users_node_keeps_its_scalar_and_needs_no_converter_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(user_operators, "_registered", {})
        autotune.onnx_operator("Shift", "local")(lambda x, shift: shift_all(*x.shape))
        model = parsed(17, "(int64[3] x) => (int64[3] y) { y = local.Shift(x, by) }", by=np.int64(-7))
        autotune.load_model(model, CPU).save(path := tmp_path / "net.safetensors")
    assert autotune.load_network(path)(np.arange(3))[0].tolist() == [-7, -6, -5]


def test_four_bit_weights_are_saved_as_codes(tmp_path):
    m, w = Model(21, x=(2, 512)), np.random.default_rng(0).integers(-8, 8, (512, 512)).astype(ml_dtypes.int4)
    model = m.finish(m.MatMul("x", m.DequantizeLinear(w, np.full((4, 512), 0.5), axis=0, block_size=128)))
    autotune.load_model(model, CPU).save(path := tmp_path / "net.safetensors")
    assert w.size / 2 < path.stat().st_size < w.size
    assert_right(autotune.load_network(path)(x := normal(2, 512))[0], x @ (w.astype(float) / 2))


def test_the_safetensors_package_reads_it(path):
    tensors = pytest.importorskip("safetensors.numpy").load_file(path)
    assert json.loads(tensors["network.json"].tobytes())["inputs"][0][0] == "x"
    assert b"__kernel" in tensors["kernel0.source"].tobytes()


def test_a_new_process_needs_no_compiler_and_none_of_the_tuner(network, path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = """if True:
        import sys, numpy as np, autotune
        np.save("y.npy", autotune.load_network("net.safetensors")(np.load("x.npy"))[0])
        print(*sys.modules)"""
    # With no PATH, PoCL would abort if it had to link a kernel at its first launch.
    settings = {name: value for name, value in os.environ.items() if not name.startswith("POCL")}
    settings |= {"PATH": str(tmp_path), "AUTOTUNE_CACHE_DIR": str(tmp_path / "cache"), "AUTOTUNE_LOGS": "absent.log"}
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=settings, text=True).split()
    assert not {"onnx", "xgboost", "cuda", "autotune.logs", "autotune.codegen", "autotune.ops"} & set(modules)
    assert not (tmp_path / "cache/kernels").exists()
    assert np.array_equal(np.load(tmp_path / "y.npy"), network(X)[0])


def test_any_cut_and_any_changed_byte_is_an_error(path):
    whole = path.read_bytes()
    header = int.from_bytes(whole[:8], "little")
    starts = [each["data_offsets"][0] for each in list(json.loads(whole[8 : 8 + header]).values())[1:]]
    for at in [*range(9), *range(9, 8 + header, 7), *(8 + header + start for start in starts), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(
                AutotuneError, match=r"net\.safetensors is (cut short|damaged|not a|a saved .* version)"
            ):
                autotune.load_network(path)
    for damaged, message in ((whole[:-100], "is cut short"), (whole + b"\n", "1 bytes follow its end")):
        path.write_bytes(damaged)
        with pytest.raises(AutotuneError, match=message):
            autotune.load_network(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read .*: No such file"),
        (two_layers().SerializeToString(), "is not a safetensors file"),
        (b"\2\0\0\0\0\0\0\0{}", "is not a saved network"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=["absent", "onnx", "weights", "pointer"],
)
def test_another_file_is_named_for_what_it_is(tmp_path, contents, message):
    if contents:
        (tmp_path / "other").write_bytes(contents)
    with pytest.raises(AutotuneError, match=message):
        autotune.load_network(tmp_path / "other")


def test_two_threads_save_to_one_path(network, path, monkeypatch):
    both, read = threading.Barrier(2, timeout=30), Workspace.read
    monkeypatch.setattr(Workspace, "read", lambda *given: (both.wait(), read(*given))[1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(network.save, [path, path]))
    assert_same(autotune.load_network(path)(X), network(X))


def test_a_tilde_is_the_home_folder(network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    network.save("~/net.safetensors")
    assert (tmp_path / "home" / "net.safetensors").exists()
    assert_same(autotune.load_network("~/net.safetensors")(X), network(X))


def test_a_later_version_is_refused(network, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(network_file, "FORMAT_VERSION", 2)
        network.save(path)
    with pytest.raises(AutotuneError, match=r"of version 2, .* reads version 1: upgrade"):
        autotune.load_network(path)


def test_a_failed_save_keeps_the_earlier_file(network, path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(Workspace, "read", full)
    with pytest.raises(AutotuneError, match=r"cannot write .*net\.safetensors: No space left"):
        network.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize("fault", ["another model", "the driver refuses"])
def test_binaries_that_do_not_suit_are_compiled_again(network, path, monkeypatch, fault):
    with monkeypatch.context() as patch:
        patch.setattr(network, "_binaries", [b"not for this driver"] * len(network.program.launches))
        if fault == "another model":
            patch.setattr(network._device, "binary_format", "another")
        network.save(path)
    with pytest.warns(AutotuneWarning, match="compiled again"):
        loaded = autotune.load_network(path)
    assert_same(loaded(X), network(X))


def test_a_cpus_kernels_are_refused_on_a_gpu(path, monkeypatch):
    device = open_device(resolve(CPU))
    monkeypatch.setattr(device, "info", replace(device.info, is_cpu=False))
    with pytest.raises(DeviceError, match="written for a CPU"):
        autotune.load_network(path, CPU)


def test_an_opencl_kernel_with_too_much_local_memory_is_refused_before_it_runs(monkeypatch):
    device = open_device(resolve(CPU))
    monkeypatch.setattr(device, "info", replace(device.info, shared_bytes=1024))
    source = "__kernel void k(__global int* x) { __local int held[1024]; held[x[0]] = 1; x[1] = held[x[2]]; }"
    with pytest.raises(autotune.CompileError, match="needs 4096 bytes of local memory"):
        device.load(Launch("k", source, ("x",), (1,), (1,)), device.compile(source))


def test_too_little_memory_is_not_taken_for_another_device(path, monkeypatch):
    monkeypatch.setattr(open_device(resolve(CPU)), "memory_bytes", 1000)
    with pytest.raises(DeviceMemoryError):
        autotune.load_network(path)


@pytest.fixture
def on_cuda(monkeypatch, tmp_path):
    """A float16 layer on the recorded driver, its file, and the driver's calls."""
    pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_target

    m = Model(x=(512, 512))
    with recorded_target(monkeypatch) as calls:
        network = autotune.load_model(m.finish(m.MatMul("x", np.ones((512, 512)))), "cuda", dtype="float16")
        network.save(path := tmp_path / "net.safetensors")
        yield network, path, calls


def test_on_cuda_the_same_card_replays_the_same_graph_without_nvrtc(on_cuda, monkeypatch):
    from autotune.runtime import cuda

    network, path, calls = on_cuda
    for name in ("describe", "_compiler"):
        monkeypatch.setattr(cuda, name, None)
    monkeypatch.setattr(cuda.CudaDevice, "compile", None)
    calls.clear()
    loaded = autotune.load_network(path)
    assert not calls  # nothing is packed
    loaded(np.ones((512, 512), np.float16))
    [graph] = [call[2] for call in calls if call[1] == "graph"]
    assert [each[0] for each in graph] == [each.name for each in network.program.run]
    assert loaded.program.run == network.program.run
    script = "import sys, autotune.runtime.cuda; assert not [each for each in sys.modules if 'nvrtc' in each]"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(DeviceError, match=r"saved on H100 \(cuda\), and cannot run on .*written for cuda"):
        autotune.load_network(path, CPU)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"shared_bytes": 1024}, "bytes of shared memory, and the limit is 1024"),
        ({"max_threads": 64}, "threads a block, and the limit is 64"),
        ({"capability": 80}, "compiled again, and that failed: .*requires .target sm_90"),
    ],
)
def test_a_card_that_lacks_something_says_what(on_cuda, monkeypatch, limits, message):
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
    network, path, _ = on_cuda
    device, info = network._device, replace(H100, name="lesser", **limits)
    device.info, device.binary_format = info, info.architecture
    device.compile = lambda source: nvrtc.compile_cubin(source, info.architecture)
    with pytest.raises(DeviceError, match=f"cannot run on lesser .*{message}"):
        autotune.load_network(path)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_on_a_gpu_it_gives_the_same_bits(tmp_path, dtype):
    network = autotune.load_model(two_layers(), "cuda", {"x": ("1..600", 64)}, dtype)
    network.save(path := tmp_path / "net.safetensors")
    loaded = autotune.load_network(path)
    for rows in (1, 600):
        assert_same(loaded(x := normal(rows, 64, dtype=dtype)), network(x))
