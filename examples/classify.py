"""Classifies a picture with real ResNet-18 weights, through ONNX and through torch.compile.

Usage: python examples/classify.py [PICTURE] [--trials N]
Needs the onnx, torch and report extras, huggingface_hub and safetensors. The weights are timm's, from Hugging Face.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import autotune


class Block(nn.Module):
    def __init__(self, ci: int, co: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(ci, co, 3, co // ci, 1, bias=False), nn.BatchNorm2d(co)
        self.conv2, self.bn2 = nn.Conv2d(co, co, 3, 1, 1, bias=False), nn.BatchNorm2d(co)
        self.downsample = nn.Sequential(*[nn.Conv2d(ci, co, 1, 2, bias=False), nn.BatchNorm2d(co)] * (ci != co))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act": nn.ReLU()}
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
    model = nn.Sequential()
    for name, layer in (layers | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten()}).items():
        model.add_module(name, layer)
    model.add_module("fc", nn.Linear(512, 1000))
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
parser.add_argument("--trials", type=int, default=8, help="for each workload")
options = parser.parse_args()

labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]  # ImageNet's
pixels = np.asarray(ImageOps.fit(Image.open(options.picture).convert("RGB"), (224, 224))) / 255
image = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None].astype(np.float32)
model, x = resnet18(), torch.from_numpy(image)
torch.onnx.export(model, (x,), "resnet18.onnx", dynamo=False)

with autotune.collect() as tasks:
    autotune.load_model("resnet18.onnx")(image)
autotune.tune(tasks, trials=options.trials, log="resnet18.log")

with autotune.apply_best("resnet18.log"), torch.no_grad():
    scores = {
        "PyTorch": model(x),
        "load_model": autotune.load_model("resnet18.onnx")(x)[0],
        "torch.compile": torch.compile(model, backend="autotune", options={"inductor": False, "freeze": True})(x),
    }
top = {name: each[0].topk(5).indices.tolist() for name, each in scores.items()}
for index in top["load_model"]:
    print(f"{scores['load_model'][0].softmax(0)[index]:6.1%}  {labels[str(index)]}")
assert top["load_model"] == top["torch.compile"] == top["PyTorch"], top
print("The top five matches PyTorch's, through both front ends.")
