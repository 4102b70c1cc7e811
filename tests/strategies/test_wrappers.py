"""Bounding against attacks, and compression."""

import pickle

import numpy as np
import pandas as pd
import pytest
from closing import closed
from helpers import sensors

from flwr_iot.strategies import Algorithm, Bounded, Compressed, Payload, Round, Update
from flwr_iot.strategies.bounding import KEPT_SHARES
from flwr_iot.strategies.changes import Received, VectorLayout
from flwr_iot.strategies.intake import Intake

ZERO = {"w": np.zeros(2, np.float32)}
TWENTY = {"data": sensors(4000), "target": "state", "features": "heat,load,mode", "clients": 20, "engine": "local"}


def stepped(algorithm, state, changes, rows):
    layout, intake = VectorLayout(Payload(ZERO)), Intake(algorithm.zero(state))
    for client, (change, count) in enumerate(zip(changes, rows, strict=True)):
        intake.add(intake.screen(algorithm, layout, client, Update({"w": np.float32(change)}, count)), None)
    return closed(algorithm, intake, Round(1, ZERO, state, len(rows), np.random.default_rng(0)))[0]


@pytest.mark.parametrize(("guide", "counted"), [(None, -3), ([0, 1], 0), ([0, -1], -6), ([1, 0], -3)])
def test_bounding_by_hand(guide, counted):
    algorithm = Bounded(Algorithm(), guide and (lambda weights, rng: {"w": weights["w"] + np.float32(guide)}))
    changes, rows = [[1, 0], [2, 0], [0, -1000]], [10, 10, 10**6]
    first = stepped(algorithm, {}, changes, rows)
    assert first.weights["w"].tolist() == pytest.approx([4 / 3, -2 / 3])
    second = stepped(algorithm, first.state, changes, rows)
    assert second.weights["w"].tolist() == pytest.approx([30 / 40, counted * 20 / 40])


def federated(algorithm, clients, size, rounds, groups=1):
    """Each client is a function from the model to its change. Return the last model, and each round's `KEPT_SHARES`."""
    weights, state, kept = {"w": np.zeros(size, np.float32)}, {}, []
    for number in range(1, rounds + 1):
        layout, intakes = VectorLayout(Payload(weights)), [Intake(algorithm.zero(state)) for _ in range(groups)]
        for client in np.random.default_rng(groups).permutation(len(clients)).tolist():
            update, intake = Update({"w": weights["w"] + clients[client](weights["w"])}, 10), intakes[client % groups]
            intake.add(intake.screen(algorithm, layout, client, update), None)
        for other in intakes[1:]:
            intakes[0].merge(pickle.loads(pickle.dumps(other)))
        this = Round(number, weights, state, len(clients), np.random.default_rng(0))
        step, total = closed(algorithm, intakes[0], this)
        weights, state = step.weights, step.state
        kept.append(total.notes[KEPT_SHARES])
    return weights["w"], kept


def descending(best, rate):
    return lambda model: rate * (np.float32(best) - model)


BESTS = 1 + np.random.default_rng(0).normal(0, 0.01, (10, 20))
RATES = np.linspace(0.1, 1.5, 20, dtype=np.float32)  # as in a network, some directions are far steeper than others
THREE_REVERSE = [descending(best, RATES * (-5 if client < 3 else 1)) for client, best in enumerate(BESTS)]


def test_reversed_updates_count_for_nothing_without_a_guide():
    model, kept = federated(Bounded(Algorithm()), THREE_REVERSE, 20, 40)
    assert kept.count({client: float(client >= 3) for client in range(10)}) >= 35
    np.testing.assert_allclose(model, BESTS[3:].mean(axis=0), atol=0.1)  # shortening alone leaves it 0.4 away


def test_a_fault_that_one_device_alone_has_is_learnt_as_well_as_by_the_plain_mean(run):
    def scores(seed):
        rng, device = np.random.default_rng(seed), np.repeat(np.arange(12), 1000)
        faulty = (device == 0) & (rng.random(len(device)) < 0.25)
        readings = rng.normal(size=(len(device), 3)) + np.outer(faulty, [0, 3, -3])
        table = pd.DataFrame(readings, columns=list("abc")).assign(device=device, label=faulty.astype(int))
        fleet = {"data": table, "target": "label", "client_column": "device", "personal": "none", "window": 0}
        return [run(fleet, engine="local", rounds=30, compare=False, bound=on).holdout["f1"] for on in (True, False)]

    bounded, plain = np.mean([scores(seed) for seed in (1, 2, 3)], axis=0)  # each has only some 20 anomalies to test on
    assert bounded > plain - 0.05 > 0.7


@pytest.mark.parametrize(
    ("length", "long", "counted"),
    [(1.0, [4, 3], 1.0), (1.0, [-7, 24], 1 - 0.28 / 0.5), (1.0, [-4, 3], 0.0), (0.25, [-4, 3], 0.75)],
    ids=["along", "a little against", "against", "against a majority that has nearly done"],
)
def test_long_updates_that_go_against_the_short_ones_by_hand(length, long, counted):
    algorithm = Bounded(Algorithm())
    state = algorithm.together({"length": length, "limit": 1.5, "rows": 10}, {})
    step = stepped(algorithm, state, [[length, 0]] * 3 + [long], [10] * 4)
    shortened = 1.5 * np.array(long) / np.hypot(*long)
    assert step.weights["w"].tolist() == pytest.approx((np.array([3 * length, 0]) + counted * shortened) / 4, abs=1e-6)


def test_one_client_is_still_heard_when_the_others_have_nothing_left_to_learn():
    def done_at_once(model):
        return np.float32([model[0] == 0, 0])

    model, _ = federated(Bounded(Algorithm()), [done_at_once] * 3 + [lambda model: np.float32([0, 100])], 2, 4)
    assert model.tolist() == pytest.approx([3 / 4, (1 + 3 * 1.5) / 4])


def test_neither_grouping_nor_order_changes_a_bit():
    models = [federated(Bounded(Algorithm()), THREE_REVERSE, 20, 10, groups)[0] for groups in (1, 3, 10)]
    assert len({model.tobytes() for model in models}) == 1


def test_a_partial_sum_holds_no_clients_update():
    algorithm, layout = Bounded(Algorithm()), VectorLayout(Payload({"w": np.zeros(10_000, np.float32)}))
    remembered = {"length": 1.0, "rows": 10, "long": layout.origin, "short": layout.origin}
    partial = algorithm.zero(algorithm.together(remembered, {}))
    assert len(pickle.dumps(partial)) < 1000
    for client in range(1000):
        partial.add(Received(client, 10, layout, vector=np.full(10_000, 0.01 + client % 2, np.float32)))
    assert len(pickle.dumps(partial)) < 6 * layout.origin.nbytes


@pytest.mark.parametrize("attack", ["flip", "reverse", "noise", "scale", "alie", "ipm"])
def test_the_default_withstands_a_fifth_of_its_clients(run, attack):
    fault = {"flip_labels": 0.2} if attack == "flip" else {"poison": 0.2, "attack": attack}
    clean, attacked = (run(TWENTY, rounds=15, **more).summary for more in ({}, fault))
    assert attacked["holdout"]["f1"] > clean["holdout"]["f1"] - 0.04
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
        arrived.append(algorithm.receive(0, update, VectorLayout(Payload(start))).change)
    assert np.count_nonzero(arrived[0]) == 100
    np.testing.assert_allclose(np.sum(arrived, axis=0) + state["compressed:unsent"], 30 * change, atol=1e-3)
    assert np.abs(state["compressed:unsent"]).max() < 15
