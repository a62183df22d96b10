"""Calls of `ops` under torch.compile, and `QuantizedLinear`."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
from helpers import CPU, assert_right, numpy_dense
from quantized_cases import FLOAT8, codes, weight

import autotune
from autotune import WorkloadError, ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error:a region has no program", "ignore::autotune.AutotuneWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def target_of(device):
    return CPU if device == "cpu" else None


def whole(function, device="cpu", dynamic=None, **options):
    options = {"fallback": False, "target": target_of(device)} | options
    return torch.compile(function, backend="autotune", fullgraph=True, dynamic=dynamic, options=options)


def layer_of(seed, dtype="int8", group=None, **keywords):
    """And the floats that its weight stands for."""
    values, scales = codes(dtype, 8, 16, seed=seed), np.full((8, 16 // (group or 16)), 0.01 + seed / 100)
    zeros = np.full(scales.shape, seed % 2 * bool(group))
    layer = autotune.QuantizedLinear(autotune.quantized(values, scales, zeros, dtype), **{"target": CPU} | keywords)
    return layer, (values.astype(float) - zeros[0, 0]) * scales[0, 0]


def test_quantized_layers_join_as_a_gate_with_its_norm_and_follow_a_new_weight(device):
    def gated(x):
        y = F.rms_norm(x, (16,), gain, 0.5)
        return layers[0][0](y).relu() * layers[1][0](y)

    layers = [layer_of(seed, "int4", 8, target=target_of(device)) for seed in (1, 3)]
    x, gain, fast = torch.randn(2, 16, device=device), torch.randn(16, device=device), whole(gated, device)
    y = F.rms_norm(x, (16,), gain, 0.5).cpu().numpy()
    for seed in (None, 5):
        layers[1] = layer_of(seed, "int4", 8, target=target_of(device)) if seed else layers[1]
        with autotune.collect() as tasks:
            got = fast(x).cpu()
        assert_right(got, np.maximum(numpy_dense(y, layers[0][1]), 0) * numpy_dense(y, layers[1][1]))
        assert [(task.gate, task.norm) for task in tasks] == [("relu", "rms")]
    [stack] = layers[0][0].weight._stacks.values()
    assert all(np.shares_memory(stack._arrays[0], layer.weight._arrays[0]) for layer, _ in layers)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "autotune"])
def test_equal_layers_share_one_graph_and_each_reads_its_own_weight(backend, device):
    x = torch.randn(3, 16, device=device)
    for seed in range(12):
        layer, decoded = layer_of(seed, target=target_of(device))
        fast = whole(layer, device) if backend == "autotune" else torch.compile(layer, backend=backend, fullgraph=True)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_right(fast(x).cpu(), numpy_dense(x.cpu().numpy(), decoded))


def test_a_region_shares_the_packed_weight_follows_a_load_and_lets_go():
    (layer, _), (other, decoded), x = layer_of(0), layer_of(1), torch.randn(3, 16)
    fast = whole(layer, freeze=True)
    torch.testing.assert_close(fast(x), layer(x))
    [packed] = map(weakref.ref, layer.weight._parts[0]._layouts.values())
    layer.load_state_dict(other.state_dict())
    gc.collect()
    assert packed() is None
    assert_right(fast(x), numpy_dense(x.numpy(), decoded))


@pytest.mark.parametrize("backend", ["aot_eager", "autotune"])
def test_sizes_vary_and_a_norm_joins_its_quantize(backend, device):
    w, gain, target = weight("int8", 8, 16)[0], torch.randn(16, device=device), target_of(device)

    def function(x, bias, eps):
        x8, scales = ops.quantize(F.layer_norm(x, (16,), gain, eps=eps).flatten(0, 1), torch.int8, target=target)
        return ops.dense(x8, w, bias, x_scale=scales, target=target).relu(), scales

    fast = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    fast = whole(function, device, True) if backend == "autotune" else fast
    for shape in ((2, 3), (3, 2)):
        inputs = torch.randn(*shape, 16, device=device), torch.randn(8, device=device), 0.5
        with (
            torch.compiler.set_stance("default" if shape[0] == 2 else "fail_on_recompile"),
            autotune.collect() as tasks,
        ):
            got = fast(*inputs)
        torch.testing.assert_close(got, function(*inputs))
    assert backend != "autotune" or list(map(str, tasks)) == [
        "quantize:m=6,k=16,norm=layer,weight=true,eps=0.5",
        "dense:m=6,n=8,k=16,input_dtype=int8,weight_dtype=int8,bias=true,act=relu",
    ]


def test_a_product_writes_the_codes_of_a_fixed_scale(device):
    linear, w, target = torch.nn.Linear(4, 4, device=device), weight("int8", 2, 2, 1, 4)[0], target_of(device)

    def function(x):
        x8, scale = ops.quantize(linear(x).relu(), "uint8", 0.02, 3, target=target)
        y = ops.conv2d(x8, w, stride=2, pad="same", x_scale=scale, x_zero=3, target=target)
        return ops.quantize(y, "int8", 0.01, target=target)[0]

    x = torch.randn(1, 3, 4, 4, device=device)
    with autotune.collect() as tasks:
        got = whole(function, device)(x)
    assert [(task.op, task.dtype) for task in tasks] == [("dense", "uint8"), ("conv2d", "int8")]
    torch.testing.assert_close(got, function(x))


def test_float_calls_and_constants_are_traced_too():
    w, x = torch.randn(8, 16), torch.randn(3, 16)
    constant, out = autotune.constant(w), torch.empty(3, 8)
    assert whole(lambda x, out: ops.dense(x, constant, out=out))(x, out) is out
    torch.testing.assert_close(out, x @ w.T)


def test_a_mistake_in_a_traced_call_is_named():
    w, x = weight("int8", 8, 16)[0], torch.randn(3, 16)
    with pytest.raises(WorkloadError, match=r"bias has shape \(3,\)"):
        torch.compile(lambda: ops.dense(x, w, x[:, 0], target=CPU), backend="aot_eager", fullgraph=True)()
    with pytest.raises(Exception, match=r"ops\.dense where .*bad value 'rule' for act"):
        whole(lambda: ops.dense(x, w, act="rule"))()


@pytest.mark.parametrize(("dtype", "group"), [("int4", 8), ("uint4", 8), (FLOAT8, None)])
def test_a_module_is_saved_and_loaded(dtype, group):
    (blank, _), (saved, _) = (layer_of(seed, dtype, group, bias=torch.randn(8)) for seed in (0, 1))
    torch.save(torch.nn.Sequential(saved).state_dict(), file := io.BytesIO())
    file.seek(0)
    twin = copy.deepcopy(blank)
    assert twin.weight is blank.weight
    torch.nn.Sequential(twin).load_state_dict(torch.load(file, weights_only=True))
    assert twin.weight is not blank.weight
    np.testing.assert_equal(twin.weight._arrays, saved.weight._arrays)
    assert torch.equal(twin.bias, saved.bias)


def test_a_state_that_does_not_fit_is_refused():
    layer, _ = layer_of(0, "uint4", 8)
    for state, message in (
        (layer_of(0, "int4", 8)[0].state_dict(), "torch.int8 in groups of 8 do not fit <uint4"),
        (layer_of(0, "uint4", 4)[0].state_dict(), r"scales must be a tensor of shape \(8, 2\)"),
        (layer.state_dict() | {"scales": torch.full((8, 2), torch.nan)}, "must be finite"),
        ({"weight": torch.ones(8, 16)}, '(?s)Missing.*"codes".*Unexpected.*"weight"'),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)


def test_a_cast_reaches_only_the_bias():
    layer, decoded = layer_of(0, bias=torch.randn(8), input_dtype="uint8", input_scale=0.0301, input_zero=128)
    x = torch.randn(3, 16).half()
    y = layer.half()(x)
    assert (y.dtype, layer.input_scale.item()) == (torch.float16, np.float32(0.0301))
    rounded = (x.double() / 0.0301).round().numpy() * 0.0301
    assert_right(y, numpy_dense(rounded, decoded) + layer.bias.numpy(), "float16")
    assert {each.device.type for each in layer.to("meta", torch.bfloat16).buffers()} == {"meta"}
    assert not layer.to_empty(device="cpu").weight._parts[0]._layouts


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weight": np.ones((8, 16))}, "that autotune.quantized made"),
        ({"bias": np.ones(3)}, "bias must hold 8 floats"),
        ({"input_dtype": "int4"}, "bad dtype"),
        ({"input_dtype": "uint8"}, "needs an input_scale"),
        ({"input_scale": 1.0}, "needs an input_dtype"),
        ({"input_dtype": "int8", "input_scale": 1.0, "input_zero": 200}, "not a value of int8"),
    ],
)
def test_a_bad_module_is_refused(keywords, message):
    with pytest.raises(WorkloadError, match=message):
        autotune.QuantizedLinear(**{"weight": weight("int8", 8, 16)[0]} | keywords)


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_tensors_that_hold_no_plain_codes_are_refused():
    with pytest.raises(autotune.WorkloadError, match=r"give its int_repr\(\)"):
        autotune.quantized(torch.quantize_per_tensor(torch.ones(2, 4), 0.1, 0, torch.qint8), 0.1)
    with pytest.raises(autotune.WorkloadError, match="meta device"):
        autotune.quantized(torch.empty(2, 4, dtype=torch.int8, device="meta"), 0.1)
