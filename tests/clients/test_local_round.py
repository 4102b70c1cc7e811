"""A client in one round, as an algorithm sees it."""

import numpy as np
import pytest

from flwr_iot.clients import RebalancingClient, Training, initial_weights
from flwr_iot.clients.network import weight_names
from flwr_iot.clients.trainers.choice import trainer_for

WIDTHS = [4, 4, 4, 1]  # two layers of one shape, which a wrong order would swap in silence
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 4)).astype(np.float32), RNG.normal(size=60).astype(np.float32)
START = dict(zip(weight_names(WIDTHS), initial_weights(WIDTHS, RNG), strict=True))


def learner(names=tuple(START)):
    trainer, training = trainer_for(None, WIDTHS, "auto", "cpu", 0), Training("mse", "sgd", 0.1, 2, 8)
    client = RebalancingClient(
        trainer, X, Y, training=training, client_id=7, rows=np.arange(10, 40), validation=np.arange(40, 60)
    )
    client.names = names
    return client.for_round(1)


@pytest.mark.parametrize(("zero", "steps"), [({"epochs": 0}, 0), ({"lr": 0.0}, 8)])
def test_zero_means_zero(zero, steps):
    local = learner().train(START, **zero)
    np.testing.assert_equal(local.weights, START)
    assert local.steps == steps


@pytest.mark.parametrize("names", [list(START), None])
def test_weights_are_read_by_name(names):
    reordered = {key: START[key] for key in ("2.weight", "2.bias", "0.weight", "0.bias", "4.weight", "4.bias")}
    np.testing.assert_equal(learner(names).train(reordered).weights, learner().train(START).weights)
    np.testing.assert_equal(learner(names).validation_losses(reordered), learner().validation_losses(START))


@pytest.mark.parametrize(
    ("weights", "more", "message"),
    [
        (START | {"other": X}, {}, "these weights hold"),
        (START, {"frozen": ["0.wieght"]}, "no array called '0.wieght'"),
        (START, {"epochs": -1}, "cannot be negative"),
    ],
)
def test_a_mistake_is_named(weights, more, message):
    with pytest.raises(ValueError, match=message):
        learner().train(weights, **more)


def test_it_knows_its_id_labels_and_training_losses():
    client, (first, _, second, _, last, _) = learner(), START.values()
    outputs = np.maximum(np.maximum(X[10:40] @ first.T, 0) @ second.T, 0) @ last[0]
    assert client.id == 7
    np.testing.assert_array_equal(client.labels(), Y[10:40])
    np.testing.assert_allclose(client.training_losses(START), (outputs - Y[10:40]) ** 2, atol=1e-5)
