"""Whole regions through torch.compile, against eager PyTorch."""

import pytest
from helpers import CPU

import autotune

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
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


def compiled(model, device="cpu", **options):
    options = {"fallback": False, "target": CPU if device == "cpu" else None} | options
    return torch.compile(model, backend="autotune", fullgraph=True, options=options)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.norm, self.out = nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(1, 1, 6, 16))

    def forward(self, ids, position):
        x = self.norm(self.rows(ids))[None, None]
        self.cache.index_copy_(2, position, x)
        mask = torch.arange(6, device=ids.device) <= position[:, None]
        return self.out(F.scaled_dot_product_attention(x, self.cache, self.cache, mask))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_decoder_writes_its_cache_in_place(device, freeze):
    model, twin = Decoder().to(device), Decoder().to(device)
    twin.load_state_dict(model.state_dict())
    fast = compiled(model, device, freeze=freeze)
    for step in range(6):  # on CUDA the later ones are a graph
        inputs = [torch.tensor([each], device=device) for each in (8 - step, step)]
        with autotune.collect() as tasks:
            torch.testing.assert_close([fast(*inputs), model.cache], [twin(*inputs), twin.cache], rtol=1e-4, atol=1e-4)
    assert {task.op for task in tasks} >= {"attention", "dense"}
    assert not any(task.op == "contiguous" and task.shape == (96,) for task in tasks)


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_mask_is_stored_once_and_only_along_the_axes_where_it_changes(device, is_padded):
    def function(x, keeps):
        mask = (torch.arange(6, device=device) >= 0)[:, None].expand(2, 1, 6, 6)
        mask = mask & keeps[:, None, None] if is_padded else mask
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(x, x, x, mask), x, x, mask)

    x, keeps = torch.randn(2, 2, 6, 8, device=device), (torch.arange(6) < torch.tensor([[6], [3]])).to(device)
    with autotune.collect() as tasks:
        torch.testing.assert_close(compiled(function, device)(x, keeps), function(x, keeps), rtol=1e-4, atol=1e-4)
    masks = {task.mask and task.mask_axes for task in tasks if task.op == "attention"}
    assert masks == {"bk" if is_padded else None} and sum(tasks.counts.values()) == 2 + is_padded


def test_a_mask_that_is_padded_and_cut_again_is_still_narrowed():
    """As PyTorch hands it to its kernels on CUDA."""

    def function(x, terms):
        mask = F.pad(terms.expand(2, 1, 6, 6) * 2, (0, 2))[..., :6]
        return F.scaled_dot_product_attention(x, x, x, mask), F.pad(x, (1, 1))[..., :8]

    x, terms = torch.randn(2, 2, 6, 8), torch.randn(2, 1, 1, 6)
    with autotune.collect() as tasks:
        torch.testing.assert_close(compiled(function)(x, terms), function(x, terms), rtol=1e-4, atol=1e-4)
    assert [task.mask_axes for task in tasks if task.op == "attention"] == ["bk"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_is_found_where_pytorch_falls_back_to_its_parts(dtype):
    def function(x, keeps):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], keeps, enable_gqa=True)

    x, keeps = torch.randn(2, 4, 6, 8), torch.ones(6, 6).tril(-1).bool()  # the first query has no key
    x, tolerance = x.to(getattr(torch, dtype)), 1e-4 if dtype == "float32" else 4e-3
    with autotune.collect() as tasks:
        torch.testing.assert_close(compiled(function)(x, keeps), function(x, keeps), rtol=tolerance, atol=tolerance)
    assert [(task.kv_heads, task.dtype) for task in tasks if task.op == "attention"] == [(2, dtype)]


def test_a_later_call_may_pass_a_view_of_what_it_writes(device):
    def function(rows, cache, places):
        return cache.index_copy_(0, places, rows * 2).sum(0)

    fast, places = compiled(function, device), torch.arange(8, device=device).flip(0)
    fast(torch.randn(8, 16, device=device), torch.randn(12, 16, device=device), places)
    twin = (cache := torch.randn(12, 16, device=device)).clone()
    torch.testing.assert_close([fast(cache[:8], cache, places), cache], [function(twin[:8], twin, places), twin])


def test_an_argument_is_written_only_after_its_old_values_are_read(device):
    def function(x):
        old = x.clone()
        x[1] = 5
        return x + old.flip(0)

    x = torch.randn(13, device=device)[1:].view(3, 4)  # not aligned
    twin = x.clone()
    torch.testing.assert_close([compiled(function, device)(x), x], [function(twin), twin])


def test_without_a_fallback_every_operator_that_we_lack_is_named():
    def function(x):
        return x.sort().values.double().sum(), torch.lgamma(x).lgamma()

    with pytest.raises(Exception, match="cannot be left to PyTorch") as caught:
        compiled(function)(torch.rand(4))
    for name in "aten.sort.default", "aten.sum.default in float64", "aten.lgamma.default (2 times)":
        assert name in str(caught.value)
    with torch.enable_grad(), pytest.raises(Exception, match="needs gradients"):
        compiled(nn.Linear(2, 2))(torch.ones(2))


@pytest.mark.parametrize("inductor", [False, True])
def test_what_we_lack_runs_between_regions(device, inductor):
    layer = nn.Linear(7, 7).to(device)

    def function(x):
        y = layer(x)
        return layer(y.sort().values), y.T

    fast = compiled(function, device, fallback=True, inductor=inductor)
    for rows in 3, 5, 40:
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 7, device=device), 0)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)


def test_a_cache_that_starts_empty(device):
    layer = nn.Linear(7, 7).to(device)

    def function(cache, x):
        return layer(torch.cat([cache, x]))

    inputs = torch.randn(0, 7, device=device), torch.randn(3, 7, device=device)
    torch.testing.assert_close(compiled(function, device)(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_an_argument_comes_from_the_host():
    fast, x = compiled(lambda x, length: x + length.to(x.device), "cuda"), torch.randn(4, device="cuda")
    for length in range(5):
        torch.testing.assert_close(fast(x, torch.tensor(length)), x + length)


def cuda_partition(function, *examples):
    """Each example is a shape and a device. No card is needed."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from autotune.networks.torch import OPTIONS
    from autotune.networks.torch.excerpts import Source
    from autotune.networks.torch.partition import partition

    with torch._subclasses.FakeTensorMode():
        module = make_fx(function)(*(torch.empty(shape, dtype=torch.half, device=on) for shape, on in examples))
    module.graph.eliminate_dead_code()
    return partition(module, Source(module.graph, [], OPTIONS, set(), set()), takes_all=True)


def test_on_cuda_moving_an_argument_from_the_host_needs_no_fallback():
    def function(x, length):
        return x + torch.ops.aten._to_copy(length, device=x.device)

    parts = cuda_partition(function, ((4,), "cuda"), ((), "cpu"))
    [region], [upload] = parts.regions.values(), parts.uploads
    assert not parts.left and upload in region.inputs


@pytest.mark.parametrize(("name", "rest"), [("flash", ()), ("efficient", (None, False)), ("cudnn", (None, False))])
def test_on_cuda_only_flash_attention_aligns_the_last_query_with_the_last_key(name, rest):
    attend = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
    examples = (((1, 2, length, 32), "cuda") for length in (5, 9))
    [region] = cuda_partition(lambda q, kv: attend(q, kv, kv, *rest, 0.0, True)[0], *examples).regions.values()
    [task] = (step.task for step in region.lowered({}, ()).steps.steps if step.task.op == "attention")
    assert (bool(task.causal), bool(task.mask)) == (name == "flash", name != "flash")


@pytest.fixture
def cuda_calls(monkeypatch):
    pytest.importorskip("cuda.bindings")
    from recorded_torch import recorded_regions

    return recorded_regions(monkeypatch, stream=7)


@pytest.mark.parametrize("freeze", [False, True])
def test_on_cuda_a_call_is_one_graph_on_the_weights_where_they_lie(cuda_calls, freeze):
    """A weight in other memory is noticed without Dynamo's guards."""
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)), torch.randn(4, 16)
    fast, graphs, old = compiled(model, freeze=freeze), [], []
    for turn in range(3):
        for _ in range(4):
            cuda_calls.clear()
            with torch.compiler.set_stance(skip_guard_eval_unsafe=turn == 2):
                y = fast(x)
        [first, graph, last] = [call[1:] for call in cuda_calls if call[1] not in ("wait", "record")]
        assert (first[::2], graph[0], last[:2]) == (("copy", x.data_ptr()), "graph", ("copy", y.data_ptr()))
        read = {address for launch in graph[1] for address in launch[1:]}
        assert {each.data_ptr() in read for each in model.parameters()} == {not freeze}
        assert graph[1] not in graphs
        graphs.append(graph[1])
        old.append(model[0].weight)  # or its address could come again
        model[0].weight = nn.Parameter(torch.randn(16, 16))


def test_on_cuda_frozen_models_of_one_class_each_read_their_own_copies(cuda_calls):
    x, read = torch.randn(4, 16), []
    models = [compiled(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), freeze=True) for _ in range(2)]
    for fast in models * 4:
        cuda_calls.clear()
        fast(x)
        read += [call[2] for call in cuda_calls if call[1] == "graph"]
    assert read[:2] == read[2:] and len(read) == 4
    first, second = (set(graph[-1][1:]) for graph in read[:2])
    assert len(first - second) == 2  # the norm's weight and bias


def test_a_region_with_no_program_runs_on_pytorchs_kernels(monkeypatch):
    def refuse(*_):
        raise autotune.WorkloadError("too large")

    monkeypatch.setattr("autotune.networks.torch.excerpts.lower_apart", refuse)
    model, x, empty = nn.Sequential(nn.Linear(7, 7), nn.Softmax(1)), torch.randn(3, 7), torch.randn(0, 7)
    torch._dynamo.mark_dynamic(x, 0)
    fast = compiled(lambda x: model(torch.cat([empty, x])), fallback=True)
    with pytest.warns(autotune.AutotuneWarning, match=r"no program \(too large\)"):
        torch.testing.assert_close(fast(x), model(x))
