"""What the project's PyTorch operators share. Importing it starts the issue of tickets."""

from typing import Any

import numpy as np
import torch

from autotune.ops.tickets import issue_tickets
from autotune.spec.errors import WorkloadError

LIBRARY = torch.library.Library("autotune", "FRAGMENT")
# Inductor's own CUDA graphs would take the memory of a packed weight for theirs.
TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def check_no_gradient(tensor: Any) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise WorkloadError("a tensor needs a gradient, but operators are for inference: use torch.no_grad()")


def _as_tensor(number: int) -> Any:
    with torch.inference_mode(False):  # or guards would tell it from the others
        return torch.from_numpy(np.array([number], np.int64))


issue_tickets(_as_tensor)
