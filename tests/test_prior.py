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

from autotune.dispatch.nearest import nearest
from autotune.dispatch.prior import Perceptrons, Trees, feature_matrix, prior_file, shipped_prior
from autotune.logs.best import LogIndex
from autotune.logs.files import Entry
from autotune.search.cost_model import CostModel

HALF = "dense:m=256,n=256,k=256,dtype=float16"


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


def test_it_moves_a_lent_config_downhill(prior):
    space = space_of("dense:m=2048,n=2048,k=2048,dtype=float16", H100)
    record = record_of(HALF, space_of(HALF, H100, "dense.wgmma", tile_m=64, tile_n=16).default)
    lent, moved = space.adapt("dense.wgmma", record.config.knobs), nearest(space, [LogIndex([Entry(record, "", 0)])])
    assert moved.record is record
    assert prior.seconds([moved.candidate.plan]) < prior.seconds([lent.plan]) / 2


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
