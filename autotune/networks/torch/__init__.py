"""The PyTorch front end: `torch.compile(model, backend="autotune")`."""

from typing import Any

OPTIONS: dict[str, Any] = {"target": None, "residual_fusion": True, "inductor": True, "freeze": False, "fallback": True}
