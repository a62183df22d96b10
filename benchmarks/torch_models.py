"""Runs models through torch.compile with no fallback, against eager PyTorch. It needs transformers and torchvision.

    python benchmarks/torch_models.py [bert vit ...] [--device cuda] [--freeze] [--dynamic]

Each is a tiny random configuration of the published architecture. The chat models must give eager's greedy tokens.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

import autotune

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
Case = tuple[Any, list[dict[str, Any]]]  # a model, and the arguments of each call


def images(name: str, side: int) -> list[dict[str, Any]]:
    return [{name: torch.randn(batch, 3, side, side)} for batch in (2, 5)]


def bert() -> Case:
    calls = []
    for batch, length in (2, 9), (3, 21):
        mask = (torch.arange(length) < torch.randint(3, length, (batch, 1))).long()
        calls.append({"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask})
    return hf.BertModel(hf.BertConfig(vocab_size=100, **SMALL)), calls


def vit() -> Case:
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SMALL)), images("pixel_values", 32)


def resnet() -> Case:
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10), images("x", 64)


def efficientnet() -> Case:
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    stages = [MBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(4, 5, 2, 8, 16, 2)]
    return EfficientNet(stages, 0.2, num_classes=10), images("x", 32)


def swin() -> Case:
    from torchvision.models.swin_transformer import SwinTransformer

    return SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10), images("x", 40)


def detr() -> Case:
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **halves)
    calls = images("pixel_values", 32)
    for call in calls:
        call["pixel_mask"] = (torch.arange(32) < 24).long().expand(len(call["pixel_values"]), 32, 32).contiguous()
    return hf.DetrForObjectDetection(config), calls


def llama(cache: str = "dynamic") -> Case:
    config = hf.LlamaConfig(vocab_size=100, num_key_value_heads=1, initializer_range=0.2, eos_token_id=None, **SMALL)
    settings = {"do_sample": False, "max_new_tokens": 12, "cache_implementation": cache, "disable_compile": True}
    return hf.LlamaForCausalLM(config), [{"input_ids": torch.randint(100, (1, n))} | settings for n in (7, 4)]


MODELS: dict[str, Callable[[], Case]] = {each.__name__: each for each in (bert, vit, resnet, efficientnet, swin, detr)}
MODELS |= {"llama": llama, "llama_static": lambda: llama("static")}


def tensors(result: Any) -> list[Any]:
    return [result] if torch.is_tensor(result) else [each for each in result.values() if torch.is_tensor(each)]


@torch.no_grad()
def run(name: str, arguments: argparse.Namespace) -> bool:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, calls = MODELS[name]()
    for norm in (each for each in model.modules() if hasattr(each, "running_var")):
        norm.running_var.uniform_(0.5, 1.5), norm.running_mean.normal_(0, 0.1)
    model.to(arguments.device).eval()
    calls = [{k: v.to(arguments.device) if torch.is_tensor(v) else v for k, v in call.items()} for call in calls]
    is_chat = name.startswith("llama")
    calls, call_model = calls if arguments.dynamic else calls[:1], model.generate if is_chat else model
    wanted = [tensors(call_model(**call)) for call in calls]
    options, start = {"fallback": False, "freeze": arguments.freeze}, time.perf_counter()
    model.forward = torch.compile(model.forward, backend="autotune", fullgraph=True, options=options)
    with autotune.collect(ranges=True) as tasks:
        pairs = [pair for call, own in zip(calls, wanted) for pair in zip(tensors(call_model(**call)), own)]  # noqa: B905
    error = max(float((got - want).abs().max() / want.abs().max()) for got, want in pairs)
    is_right = error == 0 if is_chat else error < 1e-4
    seconds, verdict = time.perf_counter() - start, "ok" if is_right else "WRONG"
    print(f"{name:14}{verdict:7}error {error:.1e}, {len(tasks)} workloads, {seconds:.0f} s", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--dynamic", action="store_true", help="call each at a second size, which makes sizes symbolic")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", autotune.AutotuneWarning)
    torch.backends.cudnn.allow_tf32 = False
    raise SystemExit(sum(not run(name, arguments) for name in arguments.models))


if __name__ == "__main__":
    main()
