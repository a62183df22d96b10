"""A convolution with the pointwise one after it or beside it, and a stem with no copy of its image."""

from dataclasses import replace

import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, as_gpu, assert_right, cpu_info, failures, normal, random_configs, space_of
from joins import BOTTLENECK, SEPARABLE, SHORTCUT, STEM, logged, rivals
from onnx_models import Model, by_onnx_runtime

import autotune
from autotune import Task, WorkloadError
from autotune.networks.onnx import read_model
from autotune.networks.patterns.logged import logged_apart
from autotune.networks.tasks import model_tasks

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

FEW_UNITS = replace(H100, compute_units=3)


def test_a_computed_operand_is_right_on_opencl():
    candidates = random_configs(SEPARABLE, cpu_info(), "conv2d_separable", 1, window_vector=16, window_w=3)
    candidates += random_configs(SEPARABLE, as_gpu(cpu_info()), "conv2d_separable", 1, window_w=2, tile_k=8)
    assert failures(candidates, CPU) == []


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize(
    ("workload", "schedule", "fixed"),
    [
        (f"{SEPARABLE},dtype=float16", "conv2d_separable.mma", {"window_vector": 4, "window_w": 2}),
        (BOTTLENECK, "conv2d_bottleneck", {"patches": True, "store": "tma", "tile_co": 32, "buffers": 2}),
        # Its boxes of b are smaller than the room that they take.
        (BOTTLENECK.replace("ci=24,hidden=72", "ci=16,hidden=8"), "conv2d_bottleneck", {"boxes": 3, "patches": False}),
        (SHORTCUT, "conv2d_sum", {"depth_layout": "direct", "swizzle": 64, "boxes": 2}),  # a step spans both images
        (f"net.stem:{STEM}", "stem_gathered.wgmma", {"tile_m": 64, "tile_n": 8, "persistent": True}),
        (f"conv2d:{STEM}", "conv2d_gathered.mma", {}),
    ],
)
def test_the_tensor_cores_are_right_in_one_kernel(workload, schedule, fixed):
    [candidate] = random_configs(workload, FEW_UNITS, schedule, 1, split_k=[1], **fixed)
    program = candidate.plan.program()
    assert len(program.run) == 1 and not program.with_role("scratch")
    assert emulated_failures([candidate]) == []


def test_gathering_is_no_default():
    workload = "conv2d:n=8,h=224,w=224,ci=3,co=32,kernel=3,stride=2,pad=1,dtype=float16"
    assert space_of(workload, H100).default.schedule.name.startswith("conv2d_nhwc")


def test_the_hidden_channels_fall_into_the_groups():
    with pytest.raises(WorkloadError, match="hidden=6 is not a multiple of groups=4"):
        Task.parse("net.conv_pair:n=1,h=4,w=4,ci=4,hidden=6,co=4,kernel=1,groups=4")


def test_the_side_has_a_pixel_for_each_of_the_results():
    with pytest.raises(WorkloadError, match="x gives 9x11 pixels, but the side at its stride 9x12"):
        Task.parse(SHORTCUT.replace("17x22", "17x23"))


def separable(group=8, is_shared=False, **second):
    m = Model(x=(2, 8, 7, 6))
    hidden = m.Relu(m.norm(m.conv("x", 8, 8, 3, group=group, bias=False), 8))
    y = m.conv(hidden, 8, 8, **second)
    return m.finish(y if second else m.Add(y, "x"), *[hidden] * is_shared)


def stem():
    m = Model(x=(1, 3, 32, 34))
    return m.finish(m.Relu(m.conv("x", 3, 8, 3, stride=2)))


@pytest.mark.parametrize(("make", "op"), [(separable, "net.conv_pair"), (stem, "net.stem")])
def test_a_network_joins_them_only_where_the_logs_show_it_faster(make, op, tmp_path):
    [whole], parts = rivals(model := make()), dict.fromkeys(model_tasks(model).counts, 1.0)
    with autotune.apply_best(logged(parts | {whole: 1.9}, tmp_path / "faster.log")):
        network = autotune.load_model(model, CPU)
    assert whole.op == op and whole in network.tasks and len(network.tasks) == len(parts) - 1
    x = normal(*network.inputs[0].shape)
    assert_right(network(x)[0], by_onnx_runtime(model, x)[0])
    for name, seconds in (("slower", parts | {whole: 2.1}), ("unmeasured", parts)):
        with autotune.apply_best(logged(seconds, tmp_path / f"{name}.log")):
            assert not logged_apart(read_model(model).graph, True, cpu_info())


def test_a_near_tie_goes_to_fewer_kernels(tmp_path):
    [whole], parts = rivals(model := separable()), dict.fromkeys(model_tasks(model).counts, 5e-6)
    with autotune.apply_best(logged(parts | {whole: 10.3e-6}, tmp_path / "close.log")):
        assert logged_apart(read_model(model).graph, True, cpu_info())


def test_which_pairs_are_offered():
    others = [separable(is_shared=True), separable(stride=2), separable(kernel=3), separable(pads=[1] * 4)]
    assert [rivals(each) for each in (*others, separable(group=1))] == [[]] * 5
    [bottleneck] = rivals(separable(group=1), dtype="float16")
    assert space_of(str(bottleneck), H100).default.schedule.name == "conv2d_bottleneck.wgmma"


def shortcut(order=1, kernel=3, act=None, **side):
    m = Model(x=(2, 8, 7, 6), y=(2, 16, 13, 12))
    makers = [lambda: m.conv("x", 8, 24, kernel, bias=False), lambda: m.conv("y", 16, 24, stride=2, **side)][::order]
    first, second = (make() for make in makers)
    return m.finish(m.Relu(m.Add(getattr(m, act)(first) if act else first, second)))


def concatenation(kernel=1, is_shared=False):
    m = Model(x=(2, 8, 7, 6), y=(2, 16, 7, 6))
    both = m.Concat("x", m.Relu("y"), axis=1)
    return m.finish(m.Sigmoid(m.conv(both, 24, 8, kernel, stride=2)), *[both] * is_shared)


@pytest.mark.parametrize("model", [shortcut(), shortcut(order=-1), concatenation()])
def test_a_network_runs_two_convolutions_as_one_sum(model, tmp_path):
    others = rivals(model, "float16")
    [whole], parts = (task for task in others if task.op == "net.conv_sum"), model_tasks(model, dtype="float16").counts
    with autotune.apply_best(logged(dict.fromkeys([*parts, *others], 1.0), tmp_path / "even.log")):
        network = autotune.load_model(model, CPU, dtype="float16")
    assert whole in network.tasks and not {"conv2d", "net.concat"} & {task.op for task in network.tasks}
    assert space_of(str(whole), H100).default.schedule.name == "conv2d_sum.wgmma"
    inputs = [normal(*port.shape, dtype="float16") for port in network.inputs]
    assert_right(network(*inputs)[0], by_onnx_runtime(model, *(x.astype("float32") for x in inputs))[0], "float16")


def test_which_sums_are_offered():
    models = [shortcut(act="Relu"), shortcut(group=2), concatenation(kernel=3), concatenation(is_shared=True)]
    assert [rivals(each, "float16") for each in models] == [[]] * 4
    assert rivals(shortcut()) == []  # no core takes float32 as one product


@pytest.mark.filterwarnings("error:a region has no program")
def test_a_frozen_model_joins_them_under_torch_compile(tmp_path):
    torch = pytest.importorskip("torch")
    conv = torch.nn.Conv2d

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.depthwise, self.pointwise = conv(8, 8, 3, 2, 1, groups=8), conv(8, 16, 1)
            self.last, self.shortcut = conv(16, 24, 1), conv(8, 24, 1, 2)

        def forward(self, x):
            return (self.last(self.pointwise(self.depthwise(x).relu()).relu()) + self.shortcut(x)).relu()

    def run():
        with torch.no_grad(), autotune.collect() as tasks:
            assert_right(fast(x), model(x).float().numpy(), "float16")
        return tasks

    torch.compiler.reset()
    model, x = Block().half().to(memory_format=torch.channels_last), torch.randn(2, 9, 8, 8).half().permute(0, 3, 1, 2)
    fast = torch.compile(model, backend="autotune", options={"freeze": True, "fallback": False, "target": CPU})
    apart = run()
    seconds = dict.fromkeys([*apart, *(task for each in apart.counts.rivals for task in each())], 1.0)
    with autotune.apply_best(logged(seconds, tmp_path / "even.log")):
        assert [task.op for task in run()] == ["net.conv_pair", "net.conv_sum"]
