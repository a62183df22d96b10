from pathlib import Path

from autotune.logs.hub import hub_file
from autotune.logs.record import Target


def test_each_device_model_has_its_own_file():
    name = "NVIDIA H100 80GB HBM3"
    targets = [Target("cuda", name, 132, "13.0"), Target("cuda", name, 16), Target("opencl", name, 132)]
    targets.append(Target("opencl", "../Intel(R) Xeon(R) @ 2.0GHz", 2))
    assert [str(hub_file(Path("hub"), target)) for target in targets] == [
        "hub/cuda-nvidia-h100-80gb-hbm3-132cu.jsonl",
        "hub/cuda-nvidia-h100-80gb-hbm3-16cu.jsonl",
        "hub/opencl-nvidia-h100-80gb-hbm3-132cu.jsonl",
        "hub/opencl-intel-xeon-2-0ghz-2cu.jsonl",
    ]
