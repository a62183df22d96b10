"""A converter for each ATen operator. It takes a `Call`, and then the operator's arguments with values for tensors."""

from autotune.networks.torch.converters import arithmetic, layers, shapes, traced  # noqa: F401 - they fill the table
from autotune.networks.torch.converters.call import CONVERTERS

__all__ = ["CONVERTERS"]
