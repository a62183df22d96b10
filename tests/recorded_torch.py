"""Tensors on the host pass for those of a CUDA device whose driver only takes notes."""

from recorded_cuda_driver import recorded_device

from autotune.execute.arrays.cuda import TorchCudaArrays


def recorded_regions(monkeypatch, stream):
    """The calls that compiled regions then make."""
    (device, calls), kind = recorded_device(monkeypatch), TorchCudaArrays()
    kind.device, kind.stream, kind.share = lambda *_: device, lambda *_: stream, lambda *_: None
    for module in "networks.torch.regions", "execute.constant":
        monkeypatch.setattr(f"autotune.{module}.kind_of", lambda _: kind)
    return calls
