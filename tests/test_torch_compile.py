"""torch.compile(backend="autotune"), against eager PyTorch."""

import copy
import warnings

import pytest
from helpers import CPU, record_of, space_of

import autotune
from autotune.logs.files import write_log
from autotune.ops import dispatch
from autotune.runtime.targets import describe, resolve

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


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


def agree(fast, model, *inputs):
    with torch.no_grad(), autotune.collect() as tasks:
        got, want = fast(*inputs), model(*inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    return [str(task).partition("weight=constant")[2] for task in tasks], tasks


@pytest.mark.parametrize("inductor", [False, True])
def test_layers_take_their_norms_and_tails(device, inductor):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Inductor failed")
        tails, _ = agree(compiled(model, inductor=inductor), model, x)
    assert tails == [",bias=true,act=relu", ",bias=true,residual=add,post=relu", ",bias=true"]


def test_residual_fusion_can_be_turned_off():
    model = Block().eval()
    assert agree(compiled(model, residual_fusion=False), model, torch.randn(2, 8, 6, 6))[0][1] == ",bias=true"


def test_changed_weights_are_seen(device):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    fast, other = compiled(model), Block().to(device).eval()
    agree(fast, model, x)
    model.load_state_dict(other.state_dict())
    agree(fast, model, x)
    with torch.no_grad():
        model.first[1].running_var.mul_(3)
    agree(fast, model, x)
    model.head.weight = nn.Parameter(torch.randn_like(model.head.weight))
    agree(fast, model, x)
    agree(compiled(other), other, x)  # which shares the compiled graph
    agree(fast, model, x)


def test_statistics_gathered_in_training_mode_are_seen():
    model, x = Block().eval(), torch.randn(2, 8, 6, 6)
    fast = compiled(model)
    agree(fast, model, x)
    with torch.no_grad():
        model.train()(x + 5)
    agree(fast, model.eval(), x)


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


def test_the_step_of_a_fused_optimizer_is_seen():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    fast = compiled(model)
    agree(fast, model, x)
    model(x).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()
    agree(fast, model, x)


def test_new_shapes(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.SiLU(), nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 2))
    fast = compiled(model.to(device).eval())
    for n, h in ((2, 6), (3, 7), (4, 9)):
        conv, dense = agree(fast, model, torch.randn(n, 4, h, 5, device=device))[1]
        assert (conv.n, conv.h, conv.act, dense.m) == (n, h, "silu", 4 * n)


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
    tails, _ = agree(compiled(model), model, torch.randn(2, 5, 8, device=device))
    assert tails == [",bias=true", ",bias=true,act=gelu", ",residual=add"]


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
    assert [(task.pad, task.act, task.residual, count) for task, count in tasks.counts.items()] == [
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


def test_it_binds_the_logs_of_its_first_call_outside_collect(tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    fast = compiled(model)
    [task] = agree(fast, model, x)[1]
    write_log(log := tmp_path / "tuned.log", [record_of(task, space_of(task, describe(resolve(CPU))).default)])
    origins, choose = [], dispatch.choose
    monkeypatch.setattr(
        dispatch, "choose", lambda *given: origins.append((chosen := choose(*given))[0].origin) or chosen
    )
    with torch.no_grad():
        with autotune.apply_best(log):
            fast(x)
        torch.testing.assert_close(fast(x), model(x))
    assert origins == ["log"]


def test_the_graph_still_runs_where_inductor_does_not(monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    model = Block().eval()
    with pytest.warns(autotune.AutotuneWarning, match=r"Inductor failed \(no compiler\)"):
        assert len(agree(compiled(model, inductor=True), model, torch.randn(2, 8, 6, 6))[0]) == 3


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="unknown option 'taget': did you mean 'target'"):
        compiled(nn.Linear(2, 2), taget="opencl")(torch.ones(2))


@pytest.mark.gpu
def test_a_call_in_a_cuda_graph():
    model, x = Block().cuda().half().eval(), torch.randn(2, 8, 6, 6, device="cuda").half()
    fast, graph = compiled(model, inductor=True), torch.cuda.CUDAGraph()
    with torch.no_grad():
        fast(x)
        with torch.cuda.graph(graph):
            y = fast(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, model(x), rtol=2e-2, atol=2e-2)
