"""The shipped cost model: boosted trees that say how far a plan's time lies from its roofline estimate.

NumPy walks them, since importing XGBoost would take longer than a choice may.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.codegen.plan import Plan
from autotune.logs.hub import shipped_folder
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES


def feature_matrix(rows: Sequence[dict[str, float]], columns: Mapping[str, int]) -> NDArray[np.float32]:
    matrix = np.full((len(rows), len(columns) + 1), np.nan, np.float32)
    for line, features in zip(matrix, rows, strict=True):
        line[[columns.get(name, -1) for name in features]] = list(features.values())
    return matrix[:, :-1]  # the last column took the features that the fit never saw


def family_of(plan: Plan) -> str:
    """Its slowest stage and the widths of its inputs. What was measured of one family says little of another."""
    stage = next(name for name in plan.features if name.startswith("is_"))
    return f"{stage} {sorted({SIZES[each.dtype] for each in plan.definition.inputs})}"


class Prior:
    """All trees' nodes lie in one set of arrays. A node's right child follows its left, and a leaf is its own left."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._columns = {name: column for column, name in enumerate(arrays["features"].tolist())}
        self._families, self._depth = set(arrays["families"].tolist()), int(arrays["depth"])
        self._mean, self._roots = float(arrays["mean"]), arrays["roots"]
        self._column, self._left = arrays["column"].astype(np.intp), arrays["left"].astype(np.intp)
        self._is_leaf = self._left == np.arange(len(self._left))
        self._value = arrays["value"]  # a leaf's, or else the least that goes right
        self._bar = np.where(self._is_leaf, np.float32(np.inf), self._value)
        self._missing_goes_right = arrays["missing_goes_right"] & ~self._is_leaf

    def knows(self, plan: Plan) -> bool:
        return family_of(plan) in self._families

    def seconds(self, plans: Sequence[Plan]) -> NDArray[np.float64]:
        return np.array([plan.estimated_seconds for plan in plans]) * np.exp(self.corrections(plans))

    def corrections(self, plans: Sequence[Plan]) -> NDArray[np.float64]:
        """The logarithm of each one's time over its estimate. For those that it does not know, the mean."""
        known = [at for at, plan in enumerate(plans) if self.knows(plan)]
        result = np.full(len(plans), self._mean)
        if known:
            matrix = feature_matrix([plans[at].features for at in known], self._columns)
            cells, rows = matrix.ravel(), np.arange(len(known))[:, None] * matrix.shape[1]
            nodes = self._roots[None]
            for _ in range(self._depth):
                values = cells[rows + self._column[nodes]]
                is_right = (values >= self._bar[nodes]) | (np.isnan(values) & self._missing_goes_right[nodes])
                nodes = self._left[nodes] + is_right
            result[known] += self._value[nodes].sum(axis=1)
        return result


def prior_file(folder: Path, device: DeviceInfo) -> Path:
    return folder / f"{device.kind}-sm{device.capability}.npz"


def shipped_prior(device: DeviceInfo) -> Prior | None:
    """That of the device's architecture, if there is one."""
    return _read(prior_file(folder, device)) if (folder := shipped_folder()) else None


@lru_cache(maxsize=16)
def _read(path: Path) -> Prior | None:
    if not path.exists():
        return None
    with np.load(path) as arrays:
        return Prior(arrays)
