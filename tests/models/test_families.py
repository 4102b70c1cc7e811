"""Every family keeps the contract: it starts, pickles, turns into arrays and back, and is stored under its name."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from flwr_iot.models.linear import Linear
from flwr_iot.models.module import Module
from flwr_iot.models.network import Network
from flwr_iot.models.predictor import FAMILIES, Predictor, family_named
from flwr_iot.store.folder import write_files
from flwr_iot.store.model_files import load_model, model_files

TRAINED = [Network((3, 5, 2)), Linear((3, 2)), Module((3, 2), "plugs:normalised")]
X, ROWS = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32), np.array([7, 1, 4])


@pytest.mark.parametrize("served", ["", *sorted(FAMILIES.keys() - {"distance"})])
@pytest.mark.parametrize("trained", TRAINED, ids=lambda family: family.name)
def test_a_family_starts_as_its_member_does_and_survives_the_way_to_a_worker(trained, served):
    family = family_named(served or trained.name, trained)
    model = Predictor(family, family.initial_weights(np.random.default_rng(1)))
    expected = trained.outputs(trained.initial_weights(np.random.default_rng(1)), X, ROWS)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.family == family
    np.testing.assert_array_equal(copy.outputs(X, ROWS, X.astype(float)), expected)


def test_arrays_that_are_named_like_a_mixtures_make_no_mixture():
    network = TRAINED[0]
    weights = network.initial_weights(np.random.default_rng(0))
    renamed = dict(zip(["fusion.rows", "local.a", "local.b", "fusion.reach"], weights.values(), strict=True))
    model = Predictor.personal(network, renamed, renamed)
    np.testing.assert_array_equal(model.outputs(X, ROWS), network.outputs(weights, X, ROWS))


def test_what_each_device_keeps_is_stored(run, tmp_path):
    model = run(rounds=1).model
    halved = {key: array / 2 for key, array in model.weights.items()}
    personal = {
        name: Predictor.personal(model.family, own, model.weights)
        for name, own in {"ash": halved, "elm": [model.weights, halved]}.items()
    }
    model = replace(model, personal=personal, thresholds={"ash": 0.25}, normal_quantiles=[0.1, 0.3])
    write_files(tmp_path, model_files(model))
    stored = load_model(tmp_path)
    assert model_files(stored) == model_files(model)
    assert [stored.of(name).family.name for name in ("ash", "elm")] == ["network", "mixture"]
    assert [stored.of(name).threshold for name in ("ash", "elm")] == [0.25, model.threshold]
