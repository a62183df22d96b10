"""Runs ONNX files as people publish them, with padding masks and at two sizes, against ONNX Runtime.

MiniLM comes from the Hugging Face hub. The others are small, have random weights, and come from both of torch.onnx's
exporters. It needs transformers and onnxscript.

    python benchmarks/published_models.py FOLDER [--target opencl] [--ranges] [--only bert vit]

With no target, each task runs by its NumPy reference. The folder keeps the exported files.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import autotune
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of
from autotune.spec.sizes import variables

TOLERANCE = {None: 1e-4, "float16": 2e-2}  # of an output's largest value
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
SMALL_SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
SMALL_SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.2}

Arrays = dict[str, Any]
rng = np.random.default_rng(0)


def _normal(*shape: int) -> Any:
    return rng.normal(size=shape).astype(np.float32)


def _padding(batch: int, length: int) -> Any:
    return (np.arange(length) < length - 2 * np.arange(batch)[:, None]).astype(np.int64)


def _text(batch: int, length: int) -> Arrays:
    ids = rng.integers(1, 99, (batch, length))
    return {"input_ids": ids, "attention_mask": _padding(batch, length), "token_type_ids": ids % 2}


def _images(batch: int, _: int) -> Arrays:
    return {"pixel_values": _normal(batch, 3, 32, 32)}


def _padded_images(batch: int, _: int) -> Arrays:
    mask = np.arange(32) < 32 - 9 * np.arange(batch)[:, None, None]
    return _images(batch, 0) | {"pixel_mask": np.broadcast_to(mask, (batch, 32, 32)).astype(np.int64)}


def _step(batch: int, length: int) -> Arrays:
    """New tokens after a cache, padded on the left."""
    new, past = length - 6, length - 2
    mask = _padding(batch, past + new)[:, ::-1].copy()
    text = {"input_ids": rng.integers(1, 99, (batch, new)), "attention_mask": mask}
    cache = {name: _normal(batch, 2, past, 8) for name in ("keys", "values")}
    return text | {"position_ids": (mask.cumsum(1) - 1)[:, past:].copy()} | cache


def _encoder(name: str, **settings: Any) -> Any:
    import transformers

    config = getattr(transformers, f"{name}Config")(**settings)
    return getattr(transformers, f"{name}Model")(config)


def _detr() -> Any:
    import transformers

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "out_features": ["stage2"]}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**sizes), num_queries=5, **SMALL_SEQ2SEQ)
    return transformers.DetrForObjectDetection(config)


def _unet() -> Any:
    from torch import nn

    def block(given: int, made: int) -> Any:
        return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(2, made), nn.SiLU())

    middle = nn.Sequential(nn.MaxPool2d(2), block(8, 16))
    parts = {"down": block(3, 8), "middle": middle, "attend": nn.MultiheadAttention(16, 2, batch_first=True)}
    return nn.ModuleDict(parts | {"up": nn.ConvTranspose2d(16, 8, 2, 2), "last": block(16, 4)})


def _run_unet(net: Any, pixel_values: Any) -> Any:
    import torch

    low = net["middle"](skip := net["down"](pixel_values))
    tokens = low.flatten(2).transpose(1, 2)
    low = low + net["attend"](tokens, tokens, tokens)[0].transpose(1, 2).reshape(low.shape)
    return net["last"](torch.cat([net["up"](low), skip], 1))


def _llama() -> Any:
    import transformers

    config = transformers.LlamaConfig(vocab_size=99, num_key_value_heads=2, initializer_range=0.2, **SMALL)
    return transformers.LlamaForCausalLM(config)


def _run_llama(net: Any, keys: Any, values: Any, **text: Any) -> Any:
    import transformers

    cache = transformers.DynamicCache()
    cache.update(keys, values, 0)
    logits = net(**text, past_key_values=cache).logits
    return logits, cache.layers[0].keys, cache.layers[0].values


class Kind(NamedTuple):
    make: Callable[[], Any]
    inputs: Callable[[int, int], Arrays]  # of a batch and a length
    run: Callable[..., Any] = lambda net, **inputs: net(**inputs)[0]
    axes: dict[str, dict[int, str]] = {}  # that vary, besides the batch  # noqa: RUF012


_VISION = {"image_size": 32, "patch_size": 8, "initializer_range": 0.2, **SMALL}
_TEXT_AXES = {name: {1: "length"} for name in _text(1, 1)}
_STEP_AXES = {"input_ids": {1: "new"}, "position_ids": {1: "new"}, "attention_mask": {1: "whole"}}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 4, **SMALL_SEQ2SEQ}
KINDS = {
    "bert": Kind(lambda: _encoder("Bert", vocab_size=99, initializer_range=0.2, **SMALL), _text, axes=_TEXT_AXES),
    "vit": Kind(lambda: _encoder("ViT", **_VISION), _images),
    "dinov2": Kind(lambda: _encoder("Dinov2", **_VISION | {"image_size": 48}), _images),
    "detr": Kind(_detr, _padded_images, lambda net, **inputs: net(**inputs)[:2]),
    "whisper": Kind(
        lambda: _encoder("Whisper", **_WHISPER).encoder, lambda n, _: {"input_features": _normal(n, 8, 24)}
    ),
    "unet": Kind(_unet, _images, _run_unet),
    "llama": Kind(_llama, _step, _run_llama, _STEP_AXES | {name: {2: "past"} for name in ("keys", "values")}),
}


def export(kind: Kind, path: Path, dynamo: bool) -> None:
    import torch

    torch.manual_seed(0)
    example = {name: torch.from_numpy(array) for name, array in kind.inputs(2, 9).items()}

    class Exported(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = kind.make()
            for weight in self.net.parameters():  # or exporters drop the norms' ones and zeros
                weight.data += torch.randn_like(weight) * 0.1 * (weight.ndim == 1)

        def forward(self, *inputs: Any) -> Any:
            return kind.run(self.net, **dict(zip(example, inputs, strict=True)))

    axes = {name: {0: "batch"} | kind.axes.get(name, {}) for name in example}
    varying = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    options = {"input_names": list(example), "dynamo": dynamo, "verbose": False, **varying}
    torch.onnx.export(Exported().eval(), tuple(example.values()), path, **options)


def files(folder: Path, names: list[str]) -> Iterator[tuple[str, Path, Callable[[int, int], Arrays]]]:
    for name in names:
        if name == "minilm":
            from huggingface_hub import hf_hub_download

            yield name, Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), _text
            continue
        for exporter in ("script", "dynamo"):
            if not (path := folder / f"{name}-{exporter}.onnx").exists():
                export(KINDS[name], path, exporter == "dynamo")
            yield path.stem, path, KINDS[name].inputs


def ranges_of(cases: list[Arrays]) -> dict[str, Any]:
    def between(*lengths: int) -> int | str:
        return lengths[0] if min(lengths) == max(lengths) else f"{min(lengths)}..{max(lengths)}"

    return {name: tuple(map(between, *(case[name].shape for case in cases))) for name in cases[0]}


def run(path: Path, cases: list[Arrays], target: str | None, dtype: str | None) -> tuple[list[Any], list[Any]]:
    """By one network for all the cases: the outputs of each, and the task of each step."""
    results = []
    if target:
        network = autotune.load_model(path, target, ranges_of(cases), dtype)
        tasks = list(network.tasks.counts.elements())
    else:
        (reading := read_model(path, ranges_of(cases), dtype)).require_complete()
        fuse(graph := reading.graph)
        tasks = [step.task for step in lower(graph).steps]
    for case in cases:
        arrays = [array.astype(dtype) if dtype and array.dtype.kind == "f" else array for array in case.values()]
        if target:
            results.append(network(*arrays))
        else:
            pairs = (zip(x.shape, case[name].shape, strict=True) for name, x in graph.inputs.items())
            sizes = {repr(size): n for own in pairs for size, n in own if repr(size) in variables(size)}
            results.append(outputs_of(graph, arrays, sizes))
    return results, tasks


def compare(path: Path, cases: list[Arrays], target: str | None, dtype: str | None) -> tuple[float, Counter[str]]:
    """The largest error, and how many steps each operator has."""
    peer, errors = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), []
    results, tasks = run(path, cases, target, dtype)
    for case, outputs in zip(cases, results, strict=True):
        for ours, theirs in zip(outputs, peer.run(None, case), strict=True):
            errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
    return float(np.max(errors)), Counter(task.op for task in tasks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target")
    parser.add_argument("--ranges", action="store_true", help="load one network for both sizes")
    parser.add_argument("--dtype", choices=["float16"])
    parser.add_argument("--only", nargs="+", choices=["minilm", *KINDS], default=["minilm", *KINDS])
    options, failures = parser.parse_args(), 0
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name, path, inputs in files(options.folder, options.only):
        cases = [inputs(3, 12), inputs(1, 7)]
        for label, own in ({"range": cases} if options.ranges else {"large": cases[:1], "small": cases[1:]}).items():
            try:
                error, steps = compare(path, own, options.target, options.dtype)
                outcome = f"error {error:.1e}, {steps.total()} steps, {steps['attention']} of them attention"
            except autotune.WorkloadError as refusal:
                error, outcome = np.inf, str(refusal)
            failures += not error <= TOLERANCE[options.dtype]
            print(f"{name:15} {label}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
