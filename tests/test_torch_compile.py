"""torch.compile(backend="autotune"), against eager PyTorch."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from exact_activations import EVERY_SIZE, assert_exact
from helpers import CPU, record_of, space_of

import autotune
from autotune.logs.files import write_log
from autotune.ops import families
from autotune.runtime.targets import describe, open_device, resolve

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error:a region has no program", "ignore::autotune.AutotuneWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


def compiled(model, **options):
    on_host = not any(each.is_cuda for each in getattr(model, "parameters", list)())
    return torch.compile(
        model, backend="autotune", options={"inductor": False, "target": CPU if on_host else None} | options
    )


def normalised(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), normalised(8), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 1), normalised(8))
        self.head = nn.Linear(8 * 3 * 3, 5)

    def forward(self, x):
        y = self.second(self.first(x))
        y += x
        return self.head(F.max_pool2d(y.relu_(), 2).view(len(x), -1))


def layers(tasks):
    return [task for task in tasks if task.op in ("conv2d", "dense")]


def agree(fast, model, *inputs):
    with torch.no_grad(), autotune.collect() as tasks:
        got, want = fast(*inputs), model(*inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    return [str(task).partition("weight=constant")[2] for task in layers(tasks)], layers(tasks)


@pytest.mark.parametrize("inductor", [False, True])
def test_layers_take_their_norms_and_epilogues(device, inductor):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Inductor failed")
        epilogues, _ = agree(compiled(model, inductor=inductor), model, x)
    # The second convolution has a bias of its own, so its norm is folded in.
    assert epilogues == [",bias=true,act=relu,batch_norm=true", ",bias=true,residual=add,post=relu", ",bias=true"]


@torch.no_grad()
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()])
def test_a_live_batch_norm_costs_no_kernel_and_follows_a_write(device, activation):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), normalised(8), activation).eval()
    model = model.to(device, torch.half, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6, device=device).half().contiguous(memory_format=torch.channels_last)
    fast = compiled(model, fallback=False)
    for _ in range(2):
        with autotune.collect() as tasks:
            got, want = fast(x).float(), copy.deepcopy(model).float()(x.float())
        assert (got - want).abs().max() < 2e-3 * want.abs().max()
        assert [task.batch_norm for task in tasks] == [True]
        model[1].running_var.mul_(1e-2)
        model[1].running_mean.sub_(1)


def test_residual_fusion_can_be_turned_off():
    model = Block().eval()
    assert agree(compiled(model, residual_fusion=False), model, torch.randn(2, 8, 6, 6))[0][1] == ",bias=true"


ACTIVATIONS = [
    *((name, getattr(F, name)) for name in ("relu", "relu6", "sigmoid", "silu", "hardswish", "gelu")),
    ("gelu_tanh", nn.GELU("tanh")),
    ("gelu", lambda y: 0.5 * y * (1 + torch.erf(y / 2**0.5))),
    ("gelu_tanh", lambda y: 0.5 * y * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3)))),
    ("hardswish", lambda y: y * F.relu6(y + 3) / 6),
    ("silu", lambda y: y * y.sigmoid()),
]


@torch.no_grad()
def test_activations_from_the_smallest_floats_to_the_largest(device):
    def function(x, w):
        return [activation(F.linear(x, w)) for _, activation in ACTIVATIONS]

    x = torch.tensor(EVERY_SIZE, device=device)[:, None]
    with autotune.collect() as tasks:
        results = compiled(function, target=CPU if device == "cpu" else None)(x, torch.ones(1, 1, device=device))
    assert {task.act for task in layers(tasks)} == {name for name, _ in ACTIVATIONS}
    for (name, _), got in zip(ACTIVATIONS, results, strict=True):
        assert_exact(name, got.cpu().numpy())


def swap(model):
    torch.utils.swap_tensors(model.first[0].weight, nn.Parameter(torch.randn_like(model.first[0].weight)))


def step_fused(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def test_any_write_to_the_weights_is_seen(device):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    fast, other = compiled(model), Block().to(device).eval()
    writes = [
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model.first[1].running_var.mul_(3),
        lambda: model.head.weight.data.mul_(-2),
        lambda: model.second[0].bias.detach().cpu().numpy().fill(1),
        lambda: setattr(model.head, "weight", nn.Parameter(torch.randn_like(model.head.weight))),
        lambda: model.train()(x + 5),
        lambda: step_fused(model),
        lambda: swap(model),
        lambda: agree(compiled(other), other, x),  # which shares the compiled graph
    ]
    agree(fast, model, x)
    for write in writes:
        with torch.no_grad():
            write()
        agree(fast, model.eval(), x)


@torch.no_grad()
def test_statistics_moved_by_functional_batch_norm():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 5, 5)
    fast = compiled(model)
    fast(x)
    F.batch_norm(torch.randn(8, 4, 5, 5) + 9, model[1].running_mean, model[1].running_var, training=True)
    agree(fast, model, x)


@torch.no_grad()
def test_weights_that_a_broadcast_brings(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, x = torch.distributed.HashStore(), torch.randn(2, 8, 6, 6)
    models = [Block().eval() for _ in range(2)]
    agree(fast := compiled(models[1]), models[1], x)

    def take_part(rank):
        group = torch.distributed.ProcessGroupGloo(store, rank, len(models), timedelta(seconds=30))
        for tensor in models[rank].state_dict().values():
            group.broadcast(tensor, 0).wait()
        group.barrier().wait()

    with ThreadPoolExecutor() as threads:
        list(threads.map(take_part, range(len(models))))
    agree(fast, models[0], x)


def test_frozen_models_each_keep_the_weights_of_their_first_call(device):
    models = [nn.Sequential(normalised(8), Block(), nn.LayerNorm(5)).to(device).eval() for _ in range(2)]
    twins, x = copy.deepcopy(models), torch.randn(2, 8, 6, 6, device=device)
    for _ in range(2):
        for model, twin in zip(models, twins, strict=True):
            epilogues, _ = agree(compiled(model, freeze=True), twin, x)
            assert epilogues == [",bias=true,act=relu", ",bias=true,residual=add,post=relu", ",bias=true"]
            for each in model.state_dict().values():
                each.add_(1)
    swap(model[1])
    agree(compiled(model, freeze=True), model, x)
    memory = weakref.ref(model[1].head.weight.untyped_storage())
    del model, models
    gc.collect()
    assert memory() is None


class Scaled(nn.Module):
    def __init__(self, weight, factor, epilogue):
        super().__init__()
        self.layer, self.factor, self.epilogue = nn.Linear(32, 16), factor, epilogue
        nn.init.normal_(self.layer.weight, std=weight)

    def forward(self, x):
        y = self.layer(x)
        return self.epilogue(self.factor(y) if callable(self.factor) else y * self.factor)


def norm_of_scale(scale):
    norm = nn.BatchNorm1d(16)
    nn.init.constant_(norm.weight, scale)
    return norm


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("size", "weight", "factor", "epilogue"),
    [
        (5000, 0.01, 1e-4, nn.Identity()),
        (1e-3, 100, 1e3, nn.ReLU()),
        (5000, 0.01, norm_of_scale(1e-4), nn.ReLU()),
        (5000, 0.01, nn.Parameter(torch.logspace(-5, 0, 16)), nn.Identity()),
    ],
)
@torch.no_grad()
def test_a_factor_that_float16_weights_cannot_hold(device, freeze, size, weight, factor, epilogue):
    model = copy.deepcopy(Scaled(weight, factor, epilogue)).to(device).half().eval()
    model.layer.bias.mul_(size * weight)
    x = (torch.randn(16, 32, device=device) * size).half()
    got, want = compiled(model, freeze=freeze)(x), copy.deepcopy(model).double()(x.double())
    assert ((got - want).abs().amax(0) <= 3e-3 * want.abs().amax(0)).all()


@pytest.mark.parametrize("epilogue", [nn.Identity(), nn.ReLU()])
@torch.no_grad()
def test_a_write_that_takes_folded_weights_out_of_float16(device, epilogue):
    model = Scaled(0.1, norm_of_scale(1), epilogue).to(device).half().eval()
    fast = compiled(model)
    for size, weight, scale in (1, 0.1, 1), (5000, 0.01, 1e-4), (1e-3, 100, 1e3):
        model.layer.weight.normal_(std=weight)
        model.layer.bias.normal_(std=size * weight)
        model.factor.weight.fill_(scale)
        x = (torch.randn(16, 32, device=device) * size).half()
        got, want = fast(x), copy.deepcopy(model).double()(x.double())
        assert (got - want).abs().max() <= 3e-3 * want.abs().max()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.a, self.b = (nn.Parameter(torch.randn(shape)) for shape in ((8, 8), (2, 8), (8, 2)))

    def forward(self, x):
        return (2 - (x @ (self.w + F.linear(self.b, self.a.T)) / 4 - 1)).relu()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_weight_that_is_computed_needs_no_record(tmp_path, freeze):
    model, workload = Adapted(), "dense:m=4,n=8,k=8,weight=constant,bias=true"
    with autotune.apply_best(log_of(tmp_path / "layer.log", workload), strict=True):
        assert str(agree(compiled(model, freeze=freeze), model, torch.randn(4, 8))[1][-1]) == workload


def test_a_frozen_shift_after_a_weight_that_is_an_argument():
    def function(x, w):
        return F.linear(x, F.linear(w, w)) + 2

    fast = compiled(function, freeze=True)
    for _ in range(2):
        assert agree(fast, function, torch.randn(3, 4), torch.randn(4, 4))[1][1].bias


@pytest.mark.parametrize(("width", "freeze", "count"), [(640, False, 1), (640, True, 0), (8, False, 0)])
@torch.no_grad()
def test_freezing_is_advised_once_where_it_would_save_much(width, freeze, count):
    fast = compiled(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).eval(), freeze=freeze)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fast(torch.randn(4, width))
    assert sum('"freeze": True' in str(each.message) for each in caught) == count


def test_a_selection_that_turns_out_empty():
    conv, layer, x = nn.Conv2d(3, 8, 1), nn.Linear(8, 4), torch.randn(5, 3, 2, 2)

    def function(x, keep):
        return layer(conv(x[keep]).relu().mean((2, 3)))

    fast = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (0, 2):
            assert len(agree(fast, function, x, torch.arange(5) < count)[1]) == count


def test_weights_made_under_inference_mode_are_not_taken_for_constants():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()).eval(), torch.randn(1, 4, 3, 3)
        fast = compiled(model)
        agree(fast, model, x)
        model[0].weight.mul_(-2)
        assert agree(fast, model, x)[1][0].act == "relu"


def test_a_buffer_made_under_inference_mode_is_not_folded():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), normalised(4)).eval(), torch.randn(1, 4, 3, 3)
    fast = compiled(model)
    with torch.inference_mode():
        agree(fast, model, x)
        model[1].running_mean = model[1].running_mean * 2
        for _ in range(2):
            model[1].running_mean += 1
            assert agree(fast, model, x)[1][0].weight == "constant"


def test_new_shapes(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.SiLU(), nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 2))
    fast = compiled(model.to(device).eval())
    for n, h in ((2, 6), (3, 7), (4, 9)):
        conv, dense = agree(fast, model, torch.randn(n, 4, h, 5, device=device))[1]
        assert (conv.n, conv.h, conv.act, dense.m) == (n, h, "silu", 4 * n)


@pytest.fixture
def kernels(monkeypatch, device):
    """The sources that have been compiled."""
    sources, own = [], type(open_device(resolve(CPU if device == "cpu" else device)))
    compile_ = own.compile
    monkeypatch.setattr(own, "compile", lambda *given: sources.append(given[1]) or compile_(*given))
    return sources


def ranges_of(fast, x):
    with torch.no_grad(), autotune.collect(ranges=True) as tasks:
        fast(x)
    return [str(task).partition(",weight")[0] for task in layers(tasks)]


def marked(x, axis=0, **bounds):
    torch._dynamo.mark_dynamic(x, axis, **bounds)
    return x


@pytest.mark.parametrize(
    ("how", "shapes", "whole"),
    [
        ("automatic", [(1, 3), (1, 5), (1, 9), (1, 700)], "m=1..4096"),
        ("dynamic", [(2, 3), (2, 3), (5, 2), (32, 512)], "m=1..65536"),
        ("bounded", [(3, 5), (3, 5), (3, 4), (3, 20)], "m=12..60"),
    ],
)
def test_a_new_length_compiles_nothing(device, kernels, how, shapes, whole):
    model = nn.Sequential(nn.Linear(7, 11), nn.GELU()).to(device).eval()
    options = {"inductor": False, "target": CPU if device == "cpu" else None}
    fast = torch.compile(model, backend="autotune", dynamic=how == "dynamic" or None, options=options)
    for number, shape in enumerate(shapes):
        kernels.clear()
        x = torch.randn(*shape, 7, device=device)
        [task] = agree(fast, model, marked(x, 1, min=4, max=20) if how == "bounded" else x)[1]
        assert task.m == shape[0] * shape[1] and (number < 2 or not kernels)
    assert ranges_of(fast, x) == [f"dense:{whole},n=11,k=7"]


def test_a_new_batch_or_image_compiles_nothing(device, kernels):
    model = nn.Sequential(nn.Conv2d(3, 5, 3, 2), normalised(5), nn.ReLU()).to(device).eval()
    options = {"inductor": False, "target": CPU if device == "cpu" else None}
    fast = torch.compile(model, backend="autotune", dynamic=True, options=options)
    for number, (n, h, w) in enumerate([(2, 9, 12), (7, 5, 6), (3, 40, 21)]):
        kernels.clear()
        agree(fast, model, x := torch.randn(n, 3, h, w, device=device))
        assert bool(kernels) == (number == 0)
    [task] = map(autotune.Task.parse, ranges_of(fast, x))
    assert list(task.ranges) == ["n", "h", "w"]


def test_a_size_beyond_the_room_that_was_left():
    model = nn.Linear(3, 2).eval()
    fast = compiled(model)
    for m in (4, 5000):
        agree(fast, model, x := marked(torch.randn(m, 3)))
    assert ranges_of(fast, x) == ["dense:m=1..65536,n=2,k=3"]


@torch.no_grad()
def test_symbolic_sizes_take_the_records_of_a_range_or_of_their_own(tmp_path, monkeypatch):
    model, origins, choose = nn.Linear(6, 4, bias=False).eval(), [], families.choose
    monkeypatch.setattr(families, "choose", lambda *given: origins.append((own := choose(*given))[0].origin) or own)
    fast = compiled(model)
    with autotune.collect(ranges=True) as tasks:
        fast(marked(torch.randn(3, 6), min=2, max=4))
    autotune.tune(tasks, CPU, 2, tmp_path / "range.log", progress=False)
    exact = log_of(tmp_path / "exact.log", *(f"dense:m={m},n=4,k=6,weight=constant" for m in (3, 9)))
    with autotune.apply_best(tmp_path / "range.log", exact, strict=True):
        for m, is_exact in (2, False), (3, True), (4, False), (9, True):
            origins.clear()
            agree(fast, model, marked(torch.randn(m, 6)) if m > 4 else torch.randn(m, 6))
            assert origins == ["log"] * is_exact
        with pytest.raises(autotune.NotTunedError, match="dense:m=8,"):
            fast(torch.randn(8, 6))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.Embedding(48, 16), nn.Linear(16, 48, bias=False)
        self.hidden = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
        self.head.weight = self.rows.weight

    def forward(self, ids):
        return self.head(self.hidden(self.rows(ids)))


@torch.no_grad()
def test_a_frozen_models_graphs_share_one_copy_until_a_reset(device):
    from autotune.networks.torch.weights import _copies

    model = Tied().to(device).eval()
    fast, twin = compiled(model, freeze=True), copy.deepcopy(model)
    for length in (30, 1, 9, 20):  # three graphs
        agree(fast, twin, torch.arange(length, device=device))
        assert sorted(each.tensor.numel() for each in _copies.values()) == [16, 16 * 16, 48 * 16]
        for each in model.parameters():
            each.add_(1)
    torch.compiler.reset()
    agree(compiled(model, freeze=True), model, torch.arange(5, device=device))


def test_a_call_that_needs_gradients_gets_them():
    model, x = Block().eval(), torch.randn(2, 8, 6, 6)
    fast, twin = compiled(model), copy.deepcopy(model)
    agree(fast, model, x)
    with pytest.warns(autotune.AutotuneWarning, match="needs gradients"):
        fast(x).sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close(model.first[0].weight.grad, twin.first[0].weight.grad)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(8, 24), nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        self.drop = nn.Dropout()

    def forward(self, x):
        x = F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0]
        h = self.up(x)
        return x + self.drop(self.down(0.5 * h * (1 + torch.erf(h / 2**0.5))))


def test_linear_layers_with_leading_axes(device):
    model = Transformer().to(device).eval()
    epilogues, _ = agree(compiled(model), model, torch.randn(2, 5, 8, device=device))
    assert epilogues == [",bias=true", ",bias=true,act=gelu", ",residual=add"]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.line = nn.Conv2d(4, 4, 2, padding="same"), nn.Conv1d(4, 4, 3, dilation=2)
        self.up = nn.ConvTranspose2d(4, 2, 2, 2)

    def forward(self, x):
        y = self.conv(F.pad(x, ()))
        x.mul_(2)  # after the convolution has read it, and before the sum
        shared = (y + x).relu()
        broadcast = self.conv(shared) + x.mean((2, 3), keepdim=True)
        twice = self.conv(broadcast)
        strided = torch.as_strided(shared, (3, 3), (5, 2), 1)
        return twice + twice.clamp(0, 5), twice, strided, shared[:, 1:], self.line(y.flatten(2)), self.up(y)


def test_what_must_not_fuse_and_what_depends_on_strides():
    model, x = Awkward().eval(), torch.randn(1, 4, 5, 5)
    with torch.no_grad(), autotune.collect() as tasks:
        given = x.clone()
        got, want = compiled(model)(given), model(x)
    torch.testing.assert_close([*got, given], [*want, x], rtol=1e-4, atol=1e-4)
    assert [each.stride()[1:] for each in got] == [each.stride()[1:] for each in want]
    assert [(task.pad, task.act, task.residual, tasks.counts[task]) for task in layers(tasks)] == [
        ((0, 0, 1, 1), None, None, 3),
        ((0, 0, 0, 0), None, None, 1),
    ]


def test_weights_that_are_arguments_and_types_that_we_lack():
    def function(x, w, bias):
        return F.linear(x, w, bias).relu(), F.linear(x.double(), w.double())

    fast = compiled(function)
    for _ in range(2):
        _, [task] = agree(fast, function, torch.randn(3, 4), torch.randn(5, 4), torch.randn(5))
        assert str(task) == "dense:m=3,n=5,k=4,bias=true,act=relu"


def log_of(path, *workloads):
    tasks = map(autotune.Task.parse, workloads)
    write_log(path, [record_of(task, space_of(task, describe(resolve(CPU))).default) for task in tasks])
    return path


@torch.no_grad()
def test_logs_apply_after_a_first_call_and_are_kept_after_their_block(tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    fast, origins, choose = compiled(model), [], families.choose
    monkeypatch.setattr(families, "choose", lambda *given: origins.append((own := choose(*given))[0].origin) or own)
    fast(x)
    other = log_of(tmp_path / "other.log", "dense:m=1,n=1,k=1")
    with autotune.apply_best(other, strict=True), pytest.raises(autotune.NotTunedError):
        fast(x)
    fast(x)
    with autotune.apply_best(log_of(tmp_path / "own.log", "dense:m=4,n=8,k=8,weight=constant,bias=true")):
        fast(x)
    torch.testing.assert_close(fast(x), model(x))
    assert [origin == "log" for origin in origins] == [False, True]


@pytest.mark.parametrize("freeze", [False, True])
def test_the_workloads_of_stored_logs_still_apply(tmp_path, freeze):
    log = log_of(
        tmp_path / "stored.log",
        "conv2d:n=2,h=6,w=6,ci=8,co=8,kernel=3,pad=1,weight=constant,bias=true,act=relu",
        "conv2d:n=2,h=6,w=6,ci=8,co=8,kernel=1,weight=constant,bias=true,residual=add,post=relu",
        "dense:m=2,n=5,k=72,weight=constant,bias=true",
    )
    model = Block().eval()
    with autotune.apply_best(log, strict=True):
        assert len(agree(compiled(model, freeze=freeze), model, torch.randn(2, 8, 6, 6))[1]) == 3


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


def test_the_graph_still_runs_where_inductor_does_not(monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    model = nn.Sequential(Block(), Sorted()).eval()
    with pytest.warns(autotune.AutotuneWarning, match=r"Inductor failed \(no compiler\)"):
        assert len(agree(compiled(model, inductor=True), model, torch.randn(2, 8, 6, 6))[0]) == 3


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="unknown option 'taget': did you mean 'target'"):
        compiled(nn.Linear(2, 2), taget="opencl")(torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_cuda_graph_replays_with_the_current_weights_unless_they_are_frozen(freeze):
    model, x = Block().cuda().half().eval(), torch.randn(2, 8, 6, 6, device="cuda").half()
    fast, graph = compiled(model, inductor=True, freeze=freeze), torch.cuda.CUDAGraph()
    twin = copy.deepcopy(model) if freeze else model
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    for _ in range(2):
        x.normal_()
        model.load_state_dict(Block().state_dict())
        graph.replay()
        torch.testing.assert_close(y, twin(x), rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
@torch.no_grad()
def test_a_call_sees_the_writes_ahead_of_it_on_its_stream():
    models, x = [Block().cuda().eval() for _ in range(2)], torch.randn(2, 8, 6, 6, device="cuda")
    runs = [(model, compiled(model), torch.cuda.Stream()) for model in models]
    for model, fast, _ in runs:
        fast(x), model(x)
    torch.cuda.synchronize()
    pairs = []
    for model, fast, stream in runs * 4:
        with torch.cuda.stream(stream), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.cuda._sleep(10_000_000)
            model.first[0].weight.data.neg_()
            pairs.append((fast(x), model(x)))
    torch.cuda.synchronize()
    for got, want in pairs:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
