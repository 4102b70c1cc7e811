"""Bounding against attacks, and compression."""

import numpy as np
import pytest
from helpers import sensors

from flwr_iot.strategies import Algorithm, Bounded, Compressed, Payload, Round, Update
from flwr_iot.strategies.changes import Layout
from flwr_iot.strategies.intake import Intake

ZERO = {"w": np.zeros(2, np.float32)}
TWENTY = {"data": sensors(4000), "target": "state", "features": "heat,load,mode", "clients": 20, "engine": "local"}


def stepped(algorithm, state, changes, rows):
    layout, intake = Layout(Payload(ZERO)), Intake(algorithm.zero(state))
    for client, (change, count) in enumerate(zip(changes, rows, strict=True)):
        intake.add(intake.screen(algorithm, layout, client, Update({"w": np.float32(change)}, count)), None)
    return intake.close(algorithm, layout, Round(1, ZERO, state, len(rows), np.random.default_rng(0)), 1)[0]


@pytest.mark.parametrize(("guide", "counted"), [(None, -3), ([0, 1], 0), ([0, -1], -6), ([1, 0], -3)])
def test_bounding_by_hand(guide, counted):
    algorithm = Bounded(Algorithm(), guide and (lambda weights, rng: {"w": weights["w"] + np.float32(guide)}))
    changes, rows = [[1, 0], [2, 0], [0, -1000]], [10, 10, 10**6]
    first = stepped(algorithm, {}, changes, rows)
    assert first.weights["w"].tolist() == pytest.approx([4 / 3, -2 / 3])
    second = stepped(algorithm, first.state, changes, rows)
    assert second.weights["w"].tolist() == pytest.approx([30 / 40, counted * 20 / 40])


@pytest.mark.parametrize("attack", ["flip", "reverse", "noise", "scale", "alie", "ipm"])
def test_the_default_withstands_a_fifth_of_its_clients(run, attack):
    fault = {"flip_labels": 0.2} if attack == "flip" else {"poison": 0.2, "attack": attack}
    clean, attacked = (run(TWENTY, rounds=15, **more).summary for more in ({}, fault))
    assert attacked["holdout"]["f1"] > clean["holdout"]["f1"] - 0.03
    assert attacked["global_test"]["loss"] != clean["global_test"]["loss"]
    if attack in ("reverse", "noise", "scale"):
        assert sorted(np.argsort(attacked["held_back"])[-4:]) == attacked["faulty_clients"]["poison"]
        assert any("Bounding held back" in event for event in attacked["events"])
    if attack == "reverse":
        assert run(TWENTY, rounds=15, bound=False, **fault).holdout["f1"] < clean["holdout"]["f1"] - 0.1
        assert not any("Bounding" in event for event in clean["events"])


@pytest.mark.parametrize(("codec", "share"), [("fp16", 0.51), ("int8", 0.26), ("topk", 0.1)])
def test_compression_saves_bytes_and_time_but_no_score(run, codec, share):
    plain, packed = (run(TWENTY, rounds=15, compress=each, bandwidth=1e4).summary for each in ("none", codec))
    assert 0.8 * share < packed["bytes_up"] / plain["bytes_up"] <= share
    assert packed["simulated_seconds"] < 0.9 * plain["simulated_seconds"]
    assert packed["holdout"]["f1"] > plain["holdout"]["f1"] - 0.02


def test_top_k_sends_later_what_it_leaves_out():
    change, start = np.random.default_rng(0).normal(size=1000).astype(np.float32), {"w": np.zeros(1000, np.float32)}

    class Constant(Algorithm):
        def client_step(self, payload, state, client):
            return Update({"w": change}), state

    algorithm, state, arrived = Compressed(Constant(), "topk", 0.1), {}, []
    for _ in range(30):
        update, state = algorithm.client_step(Payload(start), state, None)
        arrived.append(algorithm.receive(0, update, Layout(Payload(start))).change)
    assert np.count_nonzero(arrived[0]) == 100
    np.testing.assert_allclose(np.sum(arrived, axis=0) + state["compressed:unsent"], 30 * change, atol=1e-3)
    assert np.abs(state["compressed:unsent"]).max() < 15
