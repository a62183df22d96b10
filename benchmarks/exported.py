"""Exports small random transformers with both of torch.onnx's exporters, and compares them with ONNX Runtime.

Usage: python benchmarks/exported.py FOLDER [NAME...] [--target opencl] [--dtype float16]

Each is loaded once for its ranges, and called at two sizes with a padding mask. Without --target, the NumPy reference
runs it. Files in FOLDER are used again. This needs torch, transformers, onnxscript and onnxruntime.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import autotune
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of

RANGES = {"batch": "1..4", "length": "1..24", "past": "1..24", "height": "32..96/8", "width": "32..96/8"}
EXAMPLE = {"batch": 2, "length": 7, "past": 5, "height": 64, "width": 72}
SIZES = [{"batch": 1, "length": 1, "past": 9, "height": 32, "width": 40}, {**EXAMPLE, "batch": 3, "length": 12}]
TOKENS, CACHE = ("batch", "length"), ("batch", 2, "past", 8)
INPUTS = {
    "bert": {"ids": TOKENS, "mask": TOKENS},
    "vit": {"pixels": ("batch", 3, 32, 32)},
    "dinov2": {"pixels": ("batch", 3, 40, 48)},
    "detr": {"pixels": ("batch", 3, 64, 96), "mask": ("batch", 64, 96)},
    "whisper": {"features": ("batch", 8, 20)},
    "llama": {"ids": TOKENS, "mask": ("batch", "total"), "keys": CACHE, "values": CACHE},
}


def inputs_at(name: str, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    rng, sizes, arrays = np.random.default_rng(0), sizes | {"total": sizes["past"] + sizes["length"]}, {}
    for key, axes in INPUTS[name].items():
        shape = [sizes.get(axis, axis) for axis in axes]
        arrays[key] = rng.integers(0, 50, shape) if key in ("ids", "mask") else rng.standard_normal(shape, np.float32)
        if key == "mask":
            arrays[key][:] = 1
            arrays[key][-1, ..., shape[-1] * 2 // 3 + 1 :] = 0
    return arrays


def module(name: str):
    import torch
    import transformers as hf

    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
    both = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    both |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    torch.manual_seed(0)
    model = {
        "bert": lambda: hf.BertModel(hf.BertConfig(vocab_size=50, **small)),
        "vit": lambda: hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **small)),
        "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(image_size=32, patch_size=8, **small)),
        "detr": lambda: hf.DetrModel(hf.DetrConfig(backbone_config=resnet, num_queries=5, **both)),
        "whisper": lambda: hf.WhisperModel(hf.WhisperConfig(num_mel_bins=8, max_source_positions=10, **both)).encoder,
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=2, **small)),
    }[name]()

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, first, mask=None, keys=None, values=None):
            if keys is None:
                return self.model(first, *[mask] * (mask is not None)).last_hidden_state
            cache = hf.DynamicCache([(keys, values)])
            logits = self.model(first, mask, past_key_values=cache).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    return Plain().eval()


def export(name: str, path: Path, dynamo: bool) -> None:
    import torch

    arrays = tuple(map(torch.from_numpy, inputs_at(name, EXAMPLE).values()))
    axes = {key: {n: a for n, a in enumerate(own) if isinstance(a, str)} for key, own in INPUTS[name].items()}
    dynamic = {"dynamic_shapes": tuple(axes.values())} if dynamo else {"dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(module(name), arrays, path, input_names=list(axes), dynamo=dynamo, verbose=False, **dynamic)


def compare(name: str, path: Path, target: str | None, dtype: str | None) -> str:
    ranges = RANGES | {"total": "past+length"}
    shapes = {key: [ranges.get(axis, axis) for axis in axes] for key, axes in INPUTS[name].items()}
    reading, session, errors = read_model(path, shapes, dtype), onnxruntime.InferenceSession(path), []
    reading.require_complete()
    fuse(reading.graph)
    network = autotune.load_model(path, target, shapes, dtype) if target else None
    for sizes in SIZES:
        given = inputs_at(name, sizes)
        arrays = [x.astype(dtype) if dtype and x.dtype.kind == "f" else x for x in given.values()]
        results = network(*arrays) if network else outputs_of(reading.graph, arrays, sizes)
        for got, want in zip(results, session.run(None, given), strict=True):
            errors.append(np.abs(got - want).max() / np.abs(want).max())
    return f"{len(lower(reading.graph).steps)} steps, error {np.max(errors):.1e} of the largest value"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(INPUTS))
    parser.add_argument("--target")
    parser.add_argument("--dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        for exporter in ("script", "dynamo"):
            path = options.folder / f"{name}-{exporter}.onnx"
            if not path.exists():
                export(name, path, exporter == "dynamo")
            try:
                print(f"{path.stem}: {compare(name, path, options.target, options.dtype)}", flush=True)
            except autotune.WorkloadError as error:
                print(f"{path.stem}: refused: {error}", flush=True)


if __name__ == "__main__":
    main()
