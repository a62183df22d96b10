"""The shipped cost model: how far a plan's time lies from its roofline estimate.

It is the mean of boosted trees, which find steps, and of perceptrons, which follow slopes between the shapes that were
measured. NumPy runs both, since importing XGBoost would take longer than a choice may.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from autotune.codegen.plan import Plan
from autotune.logs.hub import shipped_folder
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES

Arrays = Mapping[str, NDArray[Any]]
Floats = NDArray[np.float32]


def feature_matrix(rows: Sequence[dict[str, float]], columns: Mapping[str, int]) -> Floats:
    matrix = np.full((len(rows), len(columns) + 1), np.nan, np.float32)
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for at, features in enumerate(rows):
        alike[tuple(features)].append(at)
    for names, own in alike.items():
        matrix[np.ix_(own, [columns.get(name, -1) for name in names])] = [[*rows[at].values()] for at in own]
    return matrix[:, :-1]  # the last column took the features that the fit never saw


def family_of(plan: Plan) -> str:
    """Its slowest stage and the widths of its inputs. What was measured of one family says little of another."""
    stage = next(name for name in plan.features if name.startswith("is_"))
    return f"{stage} {sorted({SIZES[each.dtype] for each in plan.definition.inputs})}"


class Trees:
    """All their nodes lie in one set of arrays. A node's right child follows its left, and a leaf is its own left."""

    def __init__(self, arrays: Arrays) -> None:
        self._depth, self._roots = int(arrays["depth"]), arrays["roots"]
        self._column, self._left = arrays["column"].astype(np.intp), arrays["left"].astype(np.intp)
        is_leaf = self._left == np.arange(len(self._left))
        self._value = arrays["value"]  # a leaf's, or else the least that goes right
        self._bar = np.where(is_leaf, np.float32(np.inf), self._value)
        self._missing_goes_right = arrays["missing_goes_right"] & ~is_leaf

    def __call__(self, matrix: Floats) -> Floats:
        cells, rows = matrix.ravel(), np.arange(len(matrix))[:, None] * matrix.shape[1]
        nodes = self._roots[None]
        for _ in range(self._depth):
            values = cells[rows + self._column[nodes]]
            is_right = (values >= self._bar[nodes]) | (np.isnan(values) & self._missing_goes_right[nodes])
            nodes = self._left[nodes] + is_right
        return self._value[nodes].sum(axis=1)


def squashed(matrix: Floats, unit: Floats) -> Floats:
    """Like logarithms, but with room for zeros and signs. What is missing counts as zero."""
    return np.arcsinh(np.where(np.isnan(matrix), 0, matrix) / unit)


class Perceptrons:
    """Several of one shape, with SiLU between their layers. Each weight's first axis counts them."""

    def __init__(self, arrays: Arrays) -> None:
        self._unit, self._lowest, self._highest, self._centre, self._spread = arrays["scaling"]
        self._layers = [
            (arrays[f"weight{at}"].astype(np.float32), arrays[f"bias{at}"]) for at in range(int(arrays["layers"]))
        ]

    def __call__(self, matrix: Floats) -> Floats:
        """A slope is not followed beyond what was measured. It calls no BLAS, whose threads would disturb timings."""
        values = ((squashed(matrix, self._unit).clip(self._lowest, self._highest) - self._centre) / self._spread)[None]
        for at, (weight, bias) in enumerate(self._layers):
            values = values * (0.5 + 0.5 * np.tanh(0.5 * values)) if at else values
            values = np.einsum("pri,poi->pro", values, weight) + bias[:, None]
        return values.mean(axis=(0, 2))


class Prior:
    def __init__(self, arrays: Arrays) -> None:
        self._columns = {name: column for column, name in enumerate(arrays["features"].tolist())}
        self._families, self._mean = set(arrays["families"].tolist()), float(arrays["mean"])
        self._trees, self._perceptrons = Trees(arrays), Perceptrons(arrays)
        self._found: WeakKeyDictionary[Plan, float] = WeakKeyDictionary()  # a search ranks a plan many times

    def knows(self, plan: Plan) -> bool:
        return family_of(plan) in self._families

    def seconds(self, plans: Sequence[Plan]) -> NDArray[np.float64]:
        return np.array([plan.estimated_seconds for plan in plans]) * np.exp(self.corrections(plans))

    def corrections(self, plans: Sequence[Plan]) -> NDArray[np.float64]:
        """The logarithm of each one's time over its estimate. For those that it does not know, the mean."""
        if fresh := [plan for plan in plans if plan not in self._found and self.knows(plan)]:
            matrix = feature_matrix([plan.features for plan in fresh], self._columns)
            self._found.update(
                zip(fresh, ((self._trees(matrix) + self._perceptrons(matrix)) / 2).tolist(), strict=True)
            )
        return self._mean + np.array([self._found.get(plan, 0.0) for plan in plans])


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
