"""ops.attention on each kind of array, and the configs that serve it."""

import re
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from helpers import CPU, H100, assert_right, normal, record_of, space_of

import autotune
from autotune import Task, WorkloadError, ops
from autotune.dispatch.choice import fallback
from autotune.dispatch.neighbours import distance
from autotune.execute.arrays import kind_of
from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs, write_log
from autotune.runtime import opencl
from autotune.runtime.targets import resolve
from autotune.spec.dtypes import numpy_dtype

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
Q, K, V = normal(2, 4, 9, 16, scale=2), normal(2, 2, 13, 16), normal(2, 2, 13, 16, seed=1)


def numpy_attention(q, k, v, mask=None, causal=False, scale=None, kv_lengths=None):
    k, v = (np.nan_to_num(each.astype(float)).repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores, keys = q.astype(float) @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5), np.arange(k.shape[2])
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    seen = np.tri(q.shape[2], len(keys), len(keys) - q.shape[2], bool) if causal else True
    weights = np.exp(scores) * (seen if kv_lengths is None else seen & (keys < kv_lengths.reshape(-1, 1, 1, 1)))
    return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300)


class OnDevice:
    """Makes arrays of one library, and reads any view of them."""

    def __init__(self, library):
        if library == "PyOpenCL":
            queue = cl.CommandQueue(cl.Context([opencl.all_devices()[resolve(CPU).number]]))
            self.dtype, self.put, self.get = "float32", lambda a: cl.array.to_device(queue, a), lambda a: a.get()
        elif library == "CuPy":
            self.dtype, self.put, self.get = "float16", pytest.importorskip("cupy").asarray, lambda a: a.get()
        else:
            torch = pytest.importorskip("torch")
            self.dtype, self.put, self.get = "float16", lambda a: torch.tensor(a).cuda(), lambda a: a.cpu().numpy()

    @staticmethod
    def heads_first(array):
        return array.transpose(1, 2) if hasattr(array, "permute") else array.transpose((0, 2, 1, 3))


@pytest.fixture(
    scope="module", params=["PyOpenCL", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("CuPy", "PyTorch"))]
)
def on(request):
    return OnDevice(request.param)


def test_everything_at_once_on_host_arrays():
    k, v, lengths = K.copy(), V.copy(), np.array([7, 0], np.int32)
    k[:, :, 7:] = v[:, :, 7:] = np.nan
    options = {"mask": normal(4, 1, 13) > -1, "causal": True, "scale": 0.2, "kv_lengths": lengths}
    out = np.ones((2, 9, 4, 16), np.float32).swapaxes(1, 2)
    assert ops.attention(Q, k, v, out=out, target=CPU, **options) is out
    assert_right(out, numpy_attention(Q, k, v, **options))
    assert not out[1].any()


def test_pytorch_on_the_host_with_a_mask_that_is_expanded_already():
    torch = pytest.importorskip("torch")
    q, k, v, mask = (torch.tensor(each).bfloat16() for each in (Q, K, V, normal(2, 1, 1, 13)))
    with autotune.collect() as tasks:
        got = ops.attention(q, k, v, mask.expand(2, 4, 9, 13), target=CPU)
    assert_right(got.float(), numpy_attention(*(each.float().numpy() for each in (q, k, v, mask))), "bfloat16")
    assert [task.mask_axes for task in tasks] == ["bk"]


def test_views_are_read_and_written_in_place(on, monkeypatch):
    projection, result = normal(2, 9, 12, 16, dtype=on.dtype), np.full((2, 9, 6, 16), 7, numpy_dtype(on.dtype))
    given, written = on.put(projection), on.put(result)
    monkeypatch.setattr(type(kind_of(given)), "snapshot", None)
    monkeypatch.setattr(type(kind_of(given)), "empty", None)
    thirds = [slice(first, first + 4) for first in (0, 4, 8)]
    ops.attention(*(on.heads_first(given[:, :, own]) for own in thirds), out=on.heads_first(written[:, :, 1:5]))
    got = on.get(written)
    want = numpy_attention(*(projection[:, :, own].swapaxes(1, 2) for own in thirds))
    assert_right(got[:, :, 1:5].swapaxes(1, 2), want, on.dtype)
    assert (got[:, :, ::5] == 7).all()


def test_views_that_a_kernel_cannot_take_and_an_out_that_overlaps(on):
    wide = normal(2, 4, 9, 32, dtype=on.dtype)
    for parts in (np.s_[..., 1:17], np.s_[..., ::2]):
        view = on.put(wide)[parts]
        assert_right(on.get(ops.attention(view, view, view)), numpy_attention(*[wide[parts]] * 3), on.dtype)
    for written in (np.s_[..., :16], np.s_[..., 8:24]):
        whole = on.put(wide)
        ops.attention(whole[..., :16], whole[..., 16:], whole[..., :16], out=whole[written])
        assert_right(on.get(whole)[written], numpy_attention(wide[..., :16], wide[..., 16:], wide[..., :16]), on.dtype)
    dense = on.put(part := wide[..., :16].copy())
    assert_right(on.get(ops.attention(dense, dense, dense, out=dense)), numpy_attention(part, part, part), on.dtype)


def test_a_growing_cache_moves_to_one_range(on, monkeypatch):
    q, cache = normal(2, 4, 1, 16, dtype=on.dtype), normal(2, 2, 2, 60, 16, dtype=on.dtype)
    on_device, held = on.put(q), on.put(cache)
    for step, length in enumerate((3, 4, 5, 6, 7, 1, 33, 60)):
        if step == 4:
            monkeypatch.setattr("autotune.ops.families.executor_for", None)
        got = ops.attention(on_device, held[0, :, :, :length], held[1, :, :, :length], causal=True)
        assert_right(on.get(got), numpy_attention(q, *cache[:, :, :, :length]), on.dtype)


def test_empty_sizes():
    for q, k in ((Q[:0], K[:0]), (Q[:, :0], K), (Q[:, :0], K[:, :0]), (Q[:, :, :0], K), (Q[..., :0], K[..., :0])):
        assert ops.attention(q, k, k, target=CPU).shape == q.shape
    none, out = K[:, :, :0], np.ones_like(Q)
    assert ops.attention(Q, none, none, target=CPU).tolist() == np.zeros_like(Q).tolist()
    assert ops.attention(Q, none, none, out=out, target=CPU) is out and not out.any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"v": V[:, :, :5]}, "q has shape (2, 4, 9, 16), k (2, 2, 13, 16) and v (2, 2, 5, 16)"),
        ({"q": Q[0]}, "q has shape (4, 9, 16)"),
        ({"q": Q[:1]}, "q has shape (1, 4, 9, 16)"),
        ({"q": Q[:, :3]}, "3 heads are not a multiple of 2"),
        (dict.fromkeys("qkv", normal(1, 1, 1, 264)), "d=264, and the most is 256"),
        ({"mask": np.ones((2, 13), bool)}, "mask has shape (2, 13), which does not broadcast to"),
        ({"mask": np.ones(13, int)}, "mask is int64"),
        ({"kv_lengths": np.ones(2, int)}, "kv_lengths is int64, but must be int32"),
        ({"kv_lengths": np.ones(3, np.int32)}, "kv_lengths has shape (3,), but (2,) is needed"),
        ({"kv_lengths": [1, 2]}, "not list"),
        ({"out": K}, "out has shape (2, 2, 13, 16)"),
        ({"k": K.astype(np.float16)}, "q is float32, but k is float16"),
        ({"k": None}, "not None"),
        ({"scale": float("nan")}, "for scale"),
        ({"scale": [1]}, "scale a number"),
    ],
)
def test_errors_name_their_cause(change, words):
    with pytest.raises(WorkloadError, match=re.escape(words)):
        ops.attention(**{"q": Q, "k": K, "v": V, "target": CPU} | change)


def test_a_tuned_range_serves_calls_and_built_kernels(tmp_path):
    workload, log = "attention:b=2,heads=4,kv_heads=2,q=9,kv=10..13,d=16,mask=bool,mask_axes=bk", tmp_path / "log"
    autotune.tune(workload, CPU, 2, log)
    with autotune.apply_best(log, strict=True):
        for count in (10, 13):
            arrays = Q, K[:, :, :count], V[:, :, :count], normal(2, 1, 1, count) > 0
            assert_right(ops.attention(*arrays, target=CPU), numpy_attention(*arrays))
            assert_right(autotune.build(workload, CPU)(*arrays), numpy_attention(*arrays))


def test_a_config_is_lent_only_to_the_same_attention_on_another_card(tmp_path):
    common = "attention:dtype=float16,heads=8,"
    encoder, decoder = (common + keys for keys in ("b=8,q=512,kv=512,d=64", "b=8,kv_heads=2,q=1,kv=2048,d=64"))
    log = tmp_path / "log"
    write_log(log, [record_of(each, space_of(each, H100).default, 2e-5) for each in (encoder, decoder)])
    logs = (LogIndex(read_logs([log])),)
    assert fallback(space_of(decoder, replace(H100, name="H200")), logs).origin == "nearest"
    near = common + "b=8,q=500,kv=500,d=64"
    assert fallback(space_of(near, H100), logs).origin == "default"
    assert distance(Task.parse(near), Task.parse(encoder)) < distance(Task.parse(near), Task.parse(decoder))
    assert distance(Task.parse(encoder), Task.parse(encoder.replace("float16", "float32"))) == np.inf
