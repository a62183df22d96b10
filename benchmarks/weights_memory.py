"""Measures the memory that a language model holds after generating text from prompts of several lengths.

Usage: python benchmarks/weights_memory.py [--device cuda] [--ways eager live frozen] [--model NAME] [--layers N]

It needs `transformers`. Without --model it builds SmolLM2-135M's shape with random weights, and downloads nothing.
Each way has a process of its own. On the CPU the figures are the process's resident memory, and on CUDA its tensors'.
"""

import argparse
import gc
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import autotune
from autotune.runtime.targets import open_device, resolve

WAYS = ("eager", "live", "frozen")
LENGTHS, NEW_TOKENS = (5, 12, 33, 70, 150, 9), 3
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def build(given: argparse.Namespace):
    dtype = getattr(torch, given.dtype)
    if given.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype)
    else:
        shape = SHAPE | {"num_hidden_layers": given.layers, "vocab_size": 49152, "tie_word_embeddings": True}
        with torch.device(given.device):
            model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=dtype)
    return model.to(given.device).eval()


def gigabytes(device: str) -> tuple[float, float]:
    """Now, and at the most."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated() / 1e9, torch.cuda.max_memory_allocated() / 1e9
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return tuple(int(status[name].split()[0]) * 1024 / 1e9 for name in ("VmRSS", "VmHWM"))


@torch.no_grad()
def measure(way: str, given: argparse.Namespace):
    warnings.simplefilter("ignore", autotune.AutotuneWarning)
    torch.manual_seed(0)
    model, compiled, seconds, scores = build(given), [], [], []
    if way != "eager":
        options = {"freeze": way == "frozen", "inductor": given.inductor}
        model.forward = torch.compile(model.forward, backend="autotune", options=options)
        device = type(open_device(resolve("cuda" if given.device == "cuda" else None)))
        compile_ = device.compile
        device.compile = lambda *arguments: compiled.append(len(seconds)) or compile_(*arguments)
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    for length in LENGTHS:
        prompt, start = torch.arange(100, 100 + length, device=given.device)[None], time.perf_counter()
        result = model.generate(prompt, **settings, return_dict_in_generate=True, output_logits=True)
        scores.append(result.logits[0].float().cpu().numpy())
        seconds.append(time.perf_counter() - start)
    held, most = gigabytes(given.device)
    weights = sum(each.nbytes for each in model.parameters()) / 1e9
    prompts = ", ".join(f"{each:.2f} s ({compiled.count(at)})" for at, each in enumerate(seconds))
    print(f"{way}: {held:.2f} GB held and {most:.2f} at most, for {weights:.2f} of weights", flush=True)
    print(f"  each prompt, with its kernels compiled: {prompts}", flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--layers", type=int, default=4, help="without --model; the real one has 30")
    parser.add_argument("--inductor", action="store_true", help="for what lies between the layers")
    given = parser.parse_args()
    workers, context = len(given.ways) if given.device == "cuda" else 1, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as processes:
        first, *others = processes.map(measure, given.ways, [given] * len(given.ways))
    for way, scores in zip(given.ways[1:], others, strict=True):
        error = max(abs(got - want).max() / abs(want).max() for got, want in zip(scores, first, strict=True))
        print(f"{way}: its logits differ from {given.ways[0]}'s by {error:.1e} of the largest")
        if not error < (1e-3 if given.dtype == "float32" else 5e-2):
            raise SystemExit("that is too much")


if __name__ == "__main__":
    main()
