"""Fits the two halves of the shipped cost model, and lays them out as the arrays that autotune reads.

An error that all a workload's trials share changes no ranking, so both fits mostly forgive it.
"""

import json
from typing import NamedTuple

import numpy as np
import xgboost

from autotune.dispatch.prior import squashed

DEPTH, ROUNDS = 7, 400
PARAMETERS = {"max_depth": DEPTH, "eta": 0.08, "subsample": 0.8, "colsample_bynode": 0.3, "max_bin": 64, "nthread": 1}
FORGIVEN = 0.9
PERCEPTRONS, WIDTHS = 2, (128, 128, 128, 1)
STEPS, BATCH, RATE, DECAY = 20_000, 256, 4e-3, 0.05
LEAST_SPREAD = 0.5  # or a rare feature would be a huge input


class Data(NamedTuple):
    matrix: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    workloads: np.ndarray  # a number for each


def trees(data: Data) -> dict:
    matrix, labels, weights, workloads = data

    def gradients(predicted, _):
        errors = predicted - labels
        shared = np.bincount(workloads, errors * weights) / np.bincount(workloads, weights)
        return (errors - FORGIVEN * shared[workloads]) * weights, weights

    table = xgboost.DMatrix(matrix, labels, weight=weights)
    return {"depth": DEPTH} | flat(xgboost.train(PARAMETERS | {"base_score": 0}, table, ROUNDS, obj=gradients))


def flat(booster) -> dict[str, np.ndarray]:
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    sizes = [len(tree["left_children"]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])

    def joined(key):
        return np.concatenate([tree[key] for tree in trees])

    left = joined("left_children")
    assert (joined("right_children") == np.where(left < 0, -1, left + 1)).all()
    return {
        "roots": roots,
        "left": np.where(left < 0, np.arange(len(left)), left + np.repeat(roots, sizes)).astype(np.int32),
        "column": joined("split_indices").astype(np.int16),
        "value": joined("split_conditions").astype(np.float32),
        "missing_goes_right": joined("default_left") == 0,
    }


def perceptrons(data: Data) -> dict:
    unit = np.float32([np.quantile(own, 0.01) if (own := each[each > 0]).size else 1 for each in abs(data.matrix.T)])
    values = squashed(data.matrix, unit)
    centre, spread = values.mean(axis=0), np.maximum(values.std(axis=0), LEAST_SPREAD)
    fitted = [_perceptron(data._replace(matrix=(values - centre) / spread), seed) for seed in range(PERCEPTRONS)]
    arrays = {"scaling": np.stack([unit, values.min(axis=0), values.max(axis=0), centre, spread])}
    for at, layers in enumerate(zip(*fitted, strict=True)):
        arrays[f"weight{at}"] = np.float16([each.weight.numpy(force=True) for each in layers])
        arrays[f"bias{at}"] = np.float32([each.bias.numpy(force=True) for each in layers])
    return arrays | {"layers": len(WIDTHS)}


def _perceptron(data: Data, seed: int) -> list:
    import torch  # the tests import this module, and need not have it

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    matrix, labels, weights, workloads = map(torch.from_numpy, data)
    layers = [torch.nn.Linear(*sides) for sides in zip((matrix.shape[1], *WIDTHS), WIDTHS, strict=False)]
    model = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.SiLU())][:-1])
    shared = torch.zeros(int(workloads.max()) + 1, requires_grad=True)
    groups = [{"params": model.parameters(), "weight_decay": DECAY}, {"params": [shared], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1)
    for rows in torch.multinomial(weights, STEPS * BATCH, replacement=True).view(STEPS, BATCH):
        own = shared[workloads[rows]]
        loss = torch.nn.functional.smooth_l1_loss(model(matrix[rows])[:, 0] + own, labels[rows].float(), beta=0.05)
        optimizer.zero_grad()
        (loss + own.square().mean() / 2).backward()
        optimizer.step()
        rates.step()
    return layers
