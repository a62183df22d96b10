"""Runs a PyTorch linear layer, with its activation, as one tuned kernel. CUDA tensors are used in place."""

import argparse

import torch

import autotune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=24)
trials = parser.parse_args().trials

device = "cuda" if torch.cuda.is_available() else "cpu"
layer, x = torch.nn.Linear(384, 512, device=device), torch.randn(96, 384, device=device)
task = autotune.Task.parse("dense:m=96,n=512,k=384,weight=constant,bias=true,act=gelu")

autotune.tune([task], trials=trials, log="layer.log")
with autotune.apply_best("layer.log"):
    kernel = autotune.build(task)  # keeps its config after the block

with torch.no_grad():
    weight = autotune.constant(layer.weight)
    torch.testing.assert_close(kernel(x, weight, layer.bias), torch.nn.functional.gelu(layer(x)), atol=1e-4, rtol=0)
print(f"{kernel.choice.schedule} matches PyTorch")
