"""Answers a question with SmolLM2, every operator of it in our kernels, and compares the text with eager PyTorch's.

Usage: python examples/generate.py [QUESTION] [--tokens N] [--budget 2m]
Needs the torch extra and transformers, which fetches the weights from Hugging Face.
"""

import argparse
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import autotune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--tokens", type=int, default=24)
parser.add_argument("--budget", help="a time to tune for, such as 2m")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# By default, transformers may replace layers by kernels from its hub, which we cannot compile.
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False).to(device).eval()
chat = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
prompt = prompt.to(device)


def answer(label: str) -> str:
    """A static cache stays where it is, so each token is written into it in place."""
    settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, **settings)[0, prompt.input_ids.shape[1] :]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    print(f"{label} ({len(tokens)} tokens, {time.perf_counter() - start:.2f} s): {text}", flush=True)
    return text


wanted = answer("eager")
model.forward = torch.compile(model.forward, backend="autotune", options={"fallback": False, "freeze": True})
with autotune.collect(ranges=True) as tasks:
    texts = [answer("ours, compiling")]
if arguments.budget:
    autotune.tune(tasks, time_budget=arguments.budget, log="generate.log")
with autotune.apply_best("generate.log") if arguments.budget else nullcontext():
    texts += [answer("ours") for _ in range(2)]
if set(texts) != {wanted}:
    raise SystemExit("the text differs from eager PyTorch's")
print("The text matches eager PyTorch's.")
