"""Runs quantized ONNX files against ONNX Runtime, or times ResNet-50 in int8 against our own float16.

MiniLM's files come from the Hugging Face hub. The ResNets have timm's weights, and onnxruntime.quantization writes
them. It needs torch, huggingface_hub, safetensors, matplotlib and onnx_ir; `--random-weights` needs no hub.

    python benchmarks/quantized_models.py FOLDER [PATTERN] [--target opencl] [--ranges] [--dtype float16]
    python benchmarks/quantized_models.py FOLDER --speed [--target cuda] [--batch 64] [--trials 32] [--random-weights]
    python benchmarks/quantized_models.py FOLDER --ties [--target opencl]

With no target, each task runs by its NumPy reference. The folder keeps the files and the log. A sum that lands on a tie
may give the next code, and later layers spread that. So a file passes if we are nearer to ONNX Runtime's plain run of
it than that run is to the float model. ONNX Runtime's own distance, with its fused kernels, is shown too.

`--ties` shows that MiniLM's dynamic file differs by ties alone. ONNX Runtime goes on from our codes after each
DynamicQuantizeLinear. Each code that it would have chosen otherwise must be at a tie, and the results must then agree.
"""

import argparse
import itertools
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from published_models import Arrays, run

import autotune
from autotune.networks.tasks import model_tasks

FORMS = {
    f"{form.lower()}-{scales}-{dtype}": {
        "quant_format": quantization.QuantFormat[form],
        "per_channel": scales == "channel",
        "activation_type": quantization.QuantType.QInt8 if dtype == "int8" else quantization.QuantType.QUInt8,
    }
    for form, scales, dtype in itertools.product(("QDQ", "QOperator"), ("tensor", "channel"), ("int8", "uint8"))
}
NEAR_A_TIE, AGREEING = 1e-4, 1e-5  # steps of a code, and a distance


def pictures(count: int, side: int, seed: int = 0) -> Any:
    """Crops of matplotlib's sample photograph."""
    from matplotlib import cbook
    from PIL import Image

    photo, rng = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), np.random.default_rng(seed)
    boxes = ((x, y, x + size, y + size) for x, y, size in rng.integers((0, 0, 200), (100, 180, 410), (count, 3)))
    pixels = np.stack([photo.resize((side, side), box=box) for box in boxes]) / 255
    return ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2).astype("float32", "C")


def downloaded(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def stored_weights(name: str) -> dict[str, Any]:
    import torch

    if name != "resnet50-random":
        from safetensors.torch import load_file

        return load_file(downloaded(f"timm/{name}.a1_in1k", "model.safetensors"))
    units, channels = [("conv1", "bn1", 64, 3, 7)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for at in range(count):
            block, width = f"layer{stage + 1}.{at}", 64 << stage
            shapes = (width, channels, 1), (width, width, 3), (4 * width, width, 1)
            units += [(f"{block}.conv{n}", f"{block}.bn{n}", *shape) for n, shape in enumerate(shapes, 1)]
            units += [(f"{block}.downsample.0", f"{block}.downsample.1", 4 * width, channels, 1)] * (at == 0)
            channels = 4 * width
    torch.manual_seed(0)
    weights = {"fc.weight": torch.randn(1000, channels) / channels**0.5, "fc.bias": torch.randn(1000)}
    for conv, norm, co, ci, side in units:
        weights[f"{conv}.weight"] = torch.randn(co, ci, side, side) / (side * ci**0.5)
        weights |= {f"{norm}.{term}": torch.rand(co) + 0.5 for term in ("running_var", "weight")}
        weights |= {f"{norm}.{term}": torch.randn(co) / 8 for term in ("running_mean", "bias")}
    return weights


def export_resnet(name: str, path: Path) -> None:
    """The names of the weights say what the layers are."""
    import torch
    from torch.nn import functional

    weights = {key: torch.nn.Parameter(each, requires_grad=False) for key, each in stored_weights(name).items()}

    def unit(x: Any, conv: str, norm: str, stride: int) -> Any:
        w, terms = weights[f"{conv}.weight"], ("running_mean", "running_var", "weight", "bias")
        y = functional.conv2d(x, w, None, stride, int(w.shape[-1]) // 2)
        return functional.batch_norm(y, *(weights[f"{norm}.{term}"] for term in terms))

    class ResNet(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
            for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
                depth, y = 2 + (f"{block}.conv3.weight" in weights), x
                stride = 2 if block.endswith("0") and block != "layer1.0" else 1
                for n in range(1, depth + 1):
                    y = unit(y.relu() if n > 1 else y, f"{block}.conv{n}", f"{block}.bn{n}", stride ** (n == depth - 1))
                if f"{block}.downsample.0.weight" in weights:
                    x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = (y + x).relu()
            pooled = functional.adaptive_avg_pool2d(x, 1).flatten(1)
            return functional.linear(pooled, weights["fc.weight"], weights["fc.bias"])

    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    model = ResNet().eval()
    model.weights = torch.nn.ParameterList(weights.values())
    torch.onnx.export(model, (torch.zeros(2, 3, 64, 64),), path, input_names=["image"], dynamic_axes=axes, dynamo=False)


def resnet(folder: Path, name: str, form: str = "") -> Path:
    """In float32, or in one of `FORMS`."""

    class Calibration(quantization.CalibrationDataReader):
        batches = ({"image": pictures(2, 224, seed)} for seed in range(1, 5))

        def get_next(self) -> Any:
            return next(self.batches, None)

    if not (plain := folder / f"{name}.onnx").exists():
        export_resnet(name, plain)
    if form and not (folder / f"{name}-{form}.onnx").exists():
        quantization.quantize_static(plain, folder / f"{name}-{form}.onnx", Calibration(), **FORMS[form])
    return folder / f"{name}-{form}.onnx" if form else plain


def minilm(folder: Path, form: str = "") -> Path:
    """In float32, as its publisher quantized it, or with the four-bit weights of ONNX Runtime's quantizer."""
    published = downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/model{'_quantized' * (form == 'dynamic')}.onnx")
    if not form.startswith("q4"):
        return published
    if not (path := folder / f"minilm-{form}.onnx").exists():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(published), block_size=32, is_symmetric=form == "q4")
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    return path


def sentences(batch: int, length: int) -> Arrays:
    ids = np.random.default_rng(batch).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - 5 * np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def files(folder: Path, pattern: str) -> Iterator[tuple[str, Path, Path, list[Arrays]]]:
    """Each one's name, the file, the float model, and two inputs."""
    for form in ("dynamic", "q4", "q4-zeros"):
        if re.search(pattern, name := f"minilm-{form}"):
            yield name, minilm(folder, form), minilm(folder), [sentences(3, 24), sentences(1, 7)]
    for form in FORMS:
        if re.search(pattern, name := f"resnet18-{form}"):
            cases = [{"image": pictures(count, 224)} for count in (4, 1)]
            yield name, resnet(folder, "resnet18", form), resnet(folder, "resnet18"), cases


def by_onnx_runtime(path: Path, cases: list[Arrays], fuses: bool = False) -> Any:
    return as_rows(results_of(path, cases, fuses))


def results_of(path: Path, cases: list[Arrays], fuses: bool = False) -> list[Any]:
    options = onnxruntime.SessionOptions()
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run(None, case) for case in cases]


def as_rows(results: list[Any]) -> Any:
    return np.concatenate([outputs[0].reshape(-1, outputs[0].shape[-1]) for outputs in results]).astype(np.float64)


def distance(got: Any, want: Any) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def kind_of(task: autotune.Task) -> str:
    types = (task.values.get(key) for key in ("input_dtype", "weight_dtype", "dtype"))
    return f"{task.op} {'/'.join(filter(None, types))}"


def check(options: argparse.Namespace) -> int:
    failures = 0
    for name, path, plain, cases in files(options.folder, options.pattern):
        cases = cases if options.ranges else cases[:1]
        results, tasks = run(path, cases, options.target, options.dtype)
        ours, theirs = as_rows(results), by_onnx_runtime(path, cases)
        fused, floats = by_onnx_runtime(path, cases, fuses=True), by_onnx_runtime(plain, cases)
        failures += not distance(ours, theirs) < distance(floats, theirs)
        print(
            f"{name}: {distance(ours, theirs):.1e} from ONNX Runtime; its fused run is {distance(fused, theirs):.1e}, "
            f"and the float model {distance(floats, theirs):.1e}. The largest element is the same in "
            f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)} rows"
        )
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(map(kind_of, tasks)).most_common())
        print(f"  {len(tasks)} steps of {len(set(tasks))} workloads: {kinds}", flush=True)
    return int(failures > 0)


def with_codes_exposed(path: Path, folder: Path) -> tuple[Path, Path, list[str]]:
    """A copy that also gives each DynamicQuantizeLinear's codes, and one that takes them, by the names returned.

    The second also gives each one's input, and the codes, the scale and the zero point that it finds itself.
    """
    giving, taking = onnx.load(path), onnx.load(path)
    nodes = [node for node in taking.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = [node.output[0] for node in nodes]
    giving.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, None) for name in names)
    taking.graph.input.extend(giving.graph.output[1:])
    for node in nodes:
        node.output[0] += " of its own"
        taking.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (*node.input, *node.output)))
    onnx.save(giving, folder / "giving.onnx")
    onnx.save(taking, folder / "taking.onnx")
    return folder / "giving.onnx", folder / "taking.onnx", names


def ties(options: argparse.Namespace) -> int:
    path, failures = minilm(options.folder, "dynamic"), 0
    giving, taking, names = with_codes_exposed(path, options.folder)
    for shape in ((3, 24), (3, 17), (2, 64), (1, 7), (4, 40)):
        case = sentences(*shape)
        [[ours, *codes]], _ = run(giving, [case], options.target, None)
        [[guided, *seen]] = results_of(taking, [case | dict(zip(names, codes, strict=True))])
        tipped = []  # for each code that differs: its node's number, by how much, and how far it is from a tie
        for number, our_codes in enumerate(codes):
            x, own, scale, _ = seen[4 * number : 4 * number + 4]
            gaps = np.abs(our_codes.astype(int) - own)
            offsets = np.abs(x[gaps > 0].astype(np.float64) / scale % 1 - 0.5)
            tipped += zip(itertools.repeat(number + 1), gaps[gaps > 0], offsets)
        theirs, left = by_onnx_runtime(path, [case]), distance(ours, guided)
        failures += not left < AGREEING or any(gap > 1 or offset > NEAR_A_TIE for _, gap, offset in tipped)
        print(
            f"{shape}: {distance(as_rows([[ours]]), theirs):.1e} from ONNX Runtime, whose fused run is "
            f"{distance(by_onnx_runtime(path, [case], fuses=True), theirs):.1e}; {left:.1e} when it takes our codes"
        )
        if tipped:
            numbers, gaps, offsets = zip(*tipped, strict=True)
            print(
                f"  {len(tipped)} of {sum(each.size for each in codes)} codes differ, by {max(gaps)}, within "
                f"{max(offsets):.1e} steps of a tie; the first is at node {numbers[0]} of {len(names)}"
            )
    return int(failures > 0)


def speed(options: argparse.Namespace) -> int:
    """Both take and give float16."""
    from autotune.jobs.bench_model import sampler_of
    from autotune.jobs.side_by_side import medians
    from autotune.measure.local import exclusive_use
    from autotune.runtime.targets import open_device, resolve

    images = {"image": pictures(options.batch, options.side).astype(np.float16)}
    shapes, log, target = {"image": images["image"].shape}, options.folder / "speed.log", resolve(options.target)
    forms, networks = {"float16": "", "int8": "qdq-channel-int8", "uint8": "qdq-channel-uint8"}, {}
    for label, form in forms.items():
        if form and options.pattern not in form:
            continue
        path = resnet(options.folder, "resnet50-random" if options.random_weights else "resnet50", form)
        if options.trials:
            counts = model_tasks(path, shapes, "float16").counts
            autotune.tune(counts, str(target), options.trials, log, time_budget=options.time_budget, progress=False)
        with autotune.apply_best(log) if options.trials else autotune.collect():
            networks[label] = autotune.load_model(path, str(target), shapes, "float16")
    scores, device = {label: as_rows([net(**images)]) for label, net in networks.items()}, open_device(target)
    with exclusive_use(target), device.current():
        times = medians({label: sampler_of(net, device, images) for label, net in networks.items()}, device.info.is_cpu)
    for label, network in networks.items():
        print(
            f"{label:8}{times[label] * 1e6:10.0f} us, {times['float16'] / times[label]:.2f} times as fast, "
            f"{len(network.program.run)} kernels, {distance(scores[label], scores['float16']):.1e} from float16"
        )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="of the files' names, such as resnet18-qdq")
    parser.add_argument("--target")
    parser.add_argument("--ranges", action="store_true", help="load one network for two sizes")
    parser.add_argument("--dtype", choices=["float16"])
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--random-weights", action="store_true", help="for --speed, which then downloads nothing")
    parser.add_argument("--ties", action="store_true")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--trials", type=int, default=32, help="for each workload; with 0, nothing is tuned")
    parser.add_argument("--time-budget", help="for each network")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return speed(options) if options.speed else ties(options) if options.ties else check(options)


if __name__ == "__main__":
    sys.exit(main())
