"""The shipped cost model."""

import random
import shutil
from dataclasses import replace

import numpy as np
import prior_fits
import pytest
import train_prior
import xgboost
from helpers import H100, record_of, space_of
from replay import load

from autotune.dispatch.descent import descend
from autotune.dispatch.nearest import nearest
from autotune.dispatch.prior import Perceptrons, Trees, feature_matrix, prior_file, shipped_prior
from autotune.logs.best import LogIndex
from autotune.logs.files import Entry
from autotune.search.cost_model import CostModel

HALF = "dense:m=256,n=256,k=256,dtype=float16"
ATTENTION = "attention:b=8,heads=12,q={0},kv={0},d=64,dtype=float16"


@pytest.fixture
def prior(tmp_path, monkeypatch):
    shutil.copy(prior_file(train_prior.SHIPPED, H100), tmp_path)
    monkeypatch.setenv("AUTOTUNE_SHIPPED_LOGS", str(tmp_path))
    return shipped_prior(H100)


@pytest.mark.parametrize("name", ["h100-conv3x3", "h100-depthwise", "h100-float32"])
def test_it_fits_todays_estimates_and_features(prior, name):
    """If not, run benchmarks/train_prior.py."""
    recorded = load(name)
    sample = [each for each in recorded.space.sample(random.Random(0), 40) if each.key[1] in recorded.seconds]
    plans, measured = [each.plan for each in sample], np.log([recorded.seconds[each.key[1]] for each in sample])
    ours, roofline = (np.mean(abs(np.log(CostModel(0, own).predict(plans)) - measured)) for own in (prior, None))
    assert ours < roofline * 2 / 3


def adapted_from(space, donor, **knobs):
    """What that one record leads to, and its config as it is."""
    record = record_of(donor, space_of(donor, H100, "wgmma", **knobs).default)
    found = nearest(space, [LogIndex([Entry(record, "", 0)])])
    return found, space.adapt(record.config.schedule, record.config.knobs)


@pytest.mark.parametrize(
    ("workload", "donor", "knobs", "gain"),
    [
        ("dense:m=2048,n=2048,k=2048,dtype=float16", HALF, {"tile_m": 64, "tile_n": 16}, 2),
        (ATTENTION.format(1024), ATTENTION.format(512), {"tile_kv": 16, "groups": 1, "resident": 1}, 1.5),
    ],
)
def test_a_poor_record_does_not_lead_it_astray(prior, workload, donor, knobs, gain):
    space = space_of(workload, H100)
    found, lent = adapted_from(space, donor, **knobs)
    chosen, poor, default = prior.seconds([each.plan for each in (found.candidate, lent, space.default)])
    assert chosen < poor / gain and chosen < default * 1.1
    assert found.record is None  # which had no part in it


def test_it_names_the_record_that_its_choice_came_from(prior):
    donor, workload = (f"dense:m={m},n=768,k=3072,dtype=float16" for m in (128, 120))
    best = descend(own := space_of(donor, H100), prior, own.suggestions).candidate
    found, _ = adapted_from(space_of(workload, H100), donor, **best.knobs)
    assert found.record.input.workload == donor


def test_one_step_takes_the_gains_of_several_knobs(monkeypatch):
    class Rule:
        def seconds(self, plans):
            return [2.0 ** -sum(each.features[name] == value for name, value in wanted.items()) for each in plans]

    wanted, space = {"knob.prefetch": 4, "knob.stages": 3, "overlap_end": True}, space_of(HALF, H100)
    start = space.adapt("dense.wgmma", {"tile_m": 64, "tile_n": 64, "boxes": 1, "stages": 2})
    monkeypatch.setattr("autotune.dispatch.descent._MOST_PLANS", 1)
    assert Rule().seconds([start.plan]) == [1]
    assert descend(space, Rule(), [start]).seconds == 1 / 8


def test_numpy_walks_the_trees_as_xgboost_does():
    space = space_of(HALF, H100)
    plans = [each.plan for each in space.sample(random.Random(0), 60)]
    names = sorted({name for plan in plans for name in plan.features})
    matrix = feature_matrix([plan.features for plan in plans], {name: at for at, name in enumerate(names)})
    assert np.isnan(matrix).any()
    labels = np.random.default_rng(0).normal(size=len(plans))
    booster = xgboost.train({"max_depth": 4, "base_score": 0.5, "nthread": 1}, xgboost.DMatrix(matrix, labels), 9)
    own = Trees({"depth": 4} | prior_fits.flat(booster))
    np.testing.assert_allclose(own(matrix) + 0.5, booster.inplace_predict(matrix), atol=1e-5)


def test_perceptrons_follow_a_slope_only_as_far_as_it_was_measured():
    """Two of them, which give twice and four times the SiLU of their input."""
    unit, lowest, highest, centre, spread = 3, 0, np.arcsinh(10), 1, 2
    arrays = {"scaling": np.float32([[unit], [lowest], [highest], [centre], [spread]]), "layers": 2}
    arrays |= {"weight0": np.ones((2, 1, 1)), "weight1": np.float16([[[2]], [[4]]])}
    arrays |= {"bias0": np.zeros((2, 1)), "bias1": np.float32([[0], [1]])}
    x = (np.arcsinh([0, 0, 2, 10, 10]) - centre) / spread
    found = Perceptrons(arrays)(np.float32([[np.nan], [-5], [6], [30], [1e9]]))
    np.testing.assert_allclose(found, 3 * x / (1 + np.exp(-x)) + 0.5, atol=1e-6)


def test_it_says_nothing_of_what_it_never_saw(prior):
    assert shipped_prior(replace(H100, capability=80)) is None
    assert prior.knows(space_of(HALF, H100).default.plan)
    unseen = space_of("attention:b=1,heads=2,q=64,kv=64,d=64", H100).suggestions[:8]
    assert len(set(prior.corrections([each.plan for each in unseen]))) == 1
