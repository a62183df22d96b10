"""The ways in which models are stored, and those that are too deep or too large."""

import numpy as np
import onnx
import pytest
from helpers import CPU, assert_right, normal
from onnx import helper, numpy_helper
from onnx_models import Model, by_onnx_runtime, by_the_definitions, parsed

import autotune
from autotune.networks.tasks import model_tasks

X = normal(2, 64)


def test_external_weights_behind_links(tmp_path):
    """As in the Hugging Face cache, where the model and its weights are both links into one folder."""
    model = parsed(13, "(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    [want], blobs, path = by_onnx_runtime(model, X), tmp_path / "blobs", tmp_path / "snapshot/m.onnx"
    blobs.mkdir(), path.parent.mkdir()
    onnx.save(model, blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name, blob in {"m.onnx": "1f", "m.data": "2e"}.items():
        (blobs / name).rename(blobs / blob)
        (path.parent / name).symlink_to(f"../blobs/{blob}")
    assert_right(*by_the_definitions(path, [X]), want)

    (blobs / "2e").write_bytes(b"cut")
    with pytest.raises(autotune.WorkloadError, match=r"m\.data' is cut short"):
        model_tasks(path)
    model.graph.initializer[0].external_data[0].value = "../blobs/2e"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(autotune.WorkloadError, match="outside the model's folder"):
        model_tasks(path)


@pytest.mark.parametrize("indices", [[1, 70], [[0, 1], [1, 6]]])
def test_sparse_weights(indices):
    parts = numpy_helper.from_array(np.float32([2, 3]), "w"), numpy_helper.from_array(np.array(indices))
    m, sparse = Model(x=X.shape), helper.make_sparse_tensor(*parts, X.shape)
    model, want = m.finish(m.Add(m.Add("x", "w"), m.Constant(sparse_value=sparse))), X.copy()
    model.graph.sparse_initializer.append(sparse)
    want[[0, 1], [1, 6]] += [4, 6]
    assert_right(*by_the_definitions(model, [X]), want)


def with_functions(body, *functions, opset=13):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> '
    return parsed(13, f"(float[2,64] x) => (float[2,64] y) {{ {body} }}" + "".join(header + f for f in functions))


def test_functions_with_defaults_and_an_opset_of_their_own():
    model = with_functions(
        "t = local.Outer(x)  y = local.Outer<slope=0.25>(t)",
        "Outer <slope: float = 0.5> (a) => (b) { t = local.Inner<s: float = @slope>(a)  b = Clip<max=1.0>(t) }",
        "Inner <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }",
        opset=9,
    )
    assert_right(*by_the_definitions(model, [X]), np.maximum(X, X / 8).clip(max=1))


def test_functions_without_end():
    with pytest.raises(autotune.WorkloadError, match=r"function '[FG]' calls itself"):
        model_tasks(
            with_functions("y = local.F(x)", *(f"{f} (a) => (b) {{ b = local.{g}(a) }}" for f, g in ("FG", "GF")))
        )
    doubling = (f"F{n} (a) => (b) {{ t = local.F{n + 1}(a)  b = local.F{n + 1}(t) }}" for n in range(40))
    with pytest.raises(autotune.WorkloadError, match="more than 1,000,000 nodes"):
        model_tasks(with_functions("y = local.F0(x)", *doubling))


def test_hundreds_of_factors_fold():
    m = Model(x=X.shape)
    y = m.MatMul("x", np.eye(64))
    for _ in range(300):
        y = m.Add(m.Mul(y, -1.0), 0.5)
    model = m.finish(y)
    assert [task.op for task in model_tasks(model).counts] == ["dense"]
    assert_right(*by_the_definitions(model, [X]), X)


HUGE = [1 << 20] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.ConstantOfShape(HUGE),
        lambda m: m.Expand(1.0, HUGE),
        lambda m: m.Expand(m.ReduceMax("x"), HUGE),
        lambda m: m.Tile(np.ones((1, 1, 1)), HUGE),
        lambda m: m.Range(0.0, 1e15, 1.0),
        lambda m: m.Pad(np.ones((1, 1, 1)), HUGE * 2),
        lambda m: m.Resize(np.ones((1, 1, 1)), "", "", HUGE),
        lambda m: m.Add(m.ConstantOfShape([1 << 22, 1]), m.ConstantOfShape([1 << 22])),
    ],
)
def test_a_constant_larger_than_memory_is_refused(make):
    m = Model(x=(1,))
    with pytest.raises(autotune.WorkloadError, match=r"its result of shape .* GiB, and memory holds"):
        model_tasks(m.finish(m.Add("x", make(m))))


def test_nodes_in_any_order():
    branch = "g () => (float[2,64] y) { y = Add(late, t) }"
    body = f"y = If<then_branch={branch}, else_branch={branch}>(yes)  late = Relu(t)  t = Neg(x)"
    model = parsed(17, f"(float[2,64] x) => (float[2,64] y) {{ {body} }}", yes=True)
    assert_right(*by_the_definitions(model, [X]), np.maximum(-X, 0) - X)
    with pytest.raises(autotune.WorkloadError, match="nothing computes 't' before it is read"):
        model_tasks(parsed(17, "(float[2,64] x) => (float[2,64] y) { y = Add(x, t)  t = Neg(y) }"))


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@pytest.mark.parametrize("rows", [2, "1..3"])
def test_an_empty_cache_passes_through_any_node(rows):
    body = """wide = Cast<to=1>(past)  q = QuantizeLinear(wide, step)  d = DequantizeLinear(q, step)
              t = Transpose(d)  y = Concat<axis=1>(t, x)"""
    model = parsed(17, f"(float[n,64] x, float16[p,n] past) => (float[n,k] y) {{ {body} }}", step=np.float32(0.1))
    net = autotune.load_model(model, CPU, {"x": (rows, 64), "past": (0, rows)})
    assert_right(*net(X, np.empty((0, 2), np.float16)), X)


def test_a_sum_of_nothing_is_refused():
    model = parsed(11, "(float[2,64] x, float[0,64] e) => (float[2,64] y) { s = ReduceSum<axes=[0]>(e) y = Add(x, s) }")
    with pytest.raises(autotune.WorkloadError, match="ReduceSum on an empty tensor"):
        by_the_definitions(model, [X])


def test_float64_is_refused_with_the_way_round():
    model = parsed(17, "(float[2,64] x) => (float[2,64] y) { d = Cast<to=11>(x)  e = Mul(d, d)  y = Cast<to=1>(e) }")
    with pytest.raises(autotune.WorkloadError, match=r'Cast to float64 .* give dtype="float32"'):
        by_the_definitions(model, [X])
    assert_right(*by_the_definitions(model, [X], "float32"), X * X)
