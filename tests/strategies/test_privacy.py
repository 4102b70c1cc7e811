"""ε against a second accountant and an audit with canaries, and what a private run lets out."""

import itertools
import json
import math
import re
from functools import partial, reduce

import numpy as np
import pandas as pd
import plugs
import pytest
from closing import closed
from helpers import FLEET, ROOT, sensors, small_fleet
from scipy import optimize, stats

from flwr_iot import SettingsError, resume
from flwr_iot.algorithms.catalogue import STRATEGIES
from flwr_iot.algorithms.detectors import DETECTORS
from flwr_iot.algorithms.flowers import FlowerStrategy
from flwr_iot.strategies import (
    Algorithm,
    AlgorithmStrategy,
    Bounded,
    Compressed,
    Kept,
    Momentum,
    Payload,
    Private,
    Round,
    Smoothed,
    Stepped,
    Update,
    Wrapper,
    epsilon_spent,
    noise_for,
)
from flwr_iot.strategies.changes import VectorLayout
from flwr_iot.strategies.intake import Intake

DELTA = 1e-5


def closed_form(mu, delta=DELTA):
    """The ε of one Gaussian mechanism whose sensitivity is `mu` deviations (Balle and Wang, 2018)."""

    def excess(epsilon):
        return (
            stats.norm.cdf(mu / 2 - epsilon / mu)
            - math.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
            - delta
        )

    return optimize.brentq(excess, 0, 5000) if excess(0) > 0 else 0.0


@pytest.mark.parametrize(("epsilon", "rounds"), [(1, 100), (8, 50), (16, 3)])
def test_the_noise_agrees_with_the_closed_form(epsilon, rounds):
    assert closed_form(math.sqrt(rounds) / noise_for(epsilon, rounds, DELTA)) == pytest.approx(epsilon, rel=1e-3)


def test_sampling_agrees_with_a_second_accountant():
    from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant

    noise = noise_for(4, 60, DELTA, 0.2)
    second = PRVAccountant([PoissonSubsampledGaussianMechanism(0.2, noise)], 0.05, DELTA / 100, [60])
    low, _, high = second.compute_epsilon(DELTA, [60])
    assert low <= epsilon_spent(noise, 60, DELTA, 0.2) <= min(4, 1.02 * high)


def audited(noise, rounds=10, canaries=300, size=40_000):
    """Return a lower bound on ε, from how well the final model tells canaries that took part from others.

    Each canary sends a long update in a direction of its own (Andrew et al., 2023).
    """
    rng, algorithm = (
        np.random.default_rng(0),
        Private(Algorithm(), noise, canaries, clip=1.0, adaptive=False, seeded=True),
    )
    places, weights, state = rng.permutation(size)[: 2 * canaries], {"w": np.zeros(size, np.float32)}, {}
    for number in range(rounds):
        layout, intake = VectorLayout(Payload(weights)), Intake(algorithm.zero(state))
        for client, place in enumerate(places[:canaries]):
            sent = weights["w"].copy()
            sent[place] += 50
            intake.add(intake.screen(algorithm, layout, client, Update({"w": sent}, rows=10**6)), None)
        step, _ = closed(algorithm, intake, Round(number, weights, state, canaries, rng))
        weights, state = step.weights, step.state
    inside, outside = np.split(weights["w"][places], 2)
    threshold = (inside.mean() + outside.mean()) / 2
    missed, accused = np.sum(inside < threshold), np.sum(outside >= threshold)
    at_most = [stats.beta.ppf(0.975, errors + 1, canaries - errors) for errors in (missed, accused)]
    return closed_form(max(1e-3, -sum(stats.norm.ppf(at_most))))


def test_canaries_stay_below_the_claim_and_catch_too_little_noise():
    noise = noise_for(4, 10, DELTA)
    assert 1 < audited(noise) < 4 < audited(noise / 10)


def private(inner):
    return Private(inner, 0.0, 5, clip=1.0, adaptive=False)


WRAPPERS = {
    "private": private,
    "bounded": Bounded,
    "compressed": lambda inner: Compressed(inner, "fp16"),
    "stepped": lambda inner: Stepped(inner, Momentum(momentum=0)),
    "smoothed": lambda inner: Smoothed(inner, 0.5),
}


def summed(algorithm, changes):
    class Sends:
        rows = 10

        def __init__(self, change):
            self.weights = {"w": np.float32(change)}

        def train(self, weights):
            return self

    start = {"w": np.zeros(2, np.float32)}
    layout, intake = VectorLayout(Payload(start)), Intake(algorithm.zero({}))
    for client, change in enumerate(changes):
        update, _ = algorithm.client_step(Payload(start), {}, Sends(change))
        intake.add(intake.screen(algorithm, layout, client, update), None)
    return 5 * closed(algorithm, intake, Round(1, start, {}, 5, np.random.default_rng(0)))[0].weights["w"]


def test_every_order_of_wrappers_is_refused_or_holds_a_client_to_the_clip():
    others = [[1, 0], [2, 0], [30, 0], [30, 0]]
    for names in itertools.chain(*(itertools.permutations(["private", *WRAPPERS], count) for count in (2, 3))):
        if "private" not in names:
            continue
        build = partial(reduce, lambda inner, name: WRAPPERS[name](inner), names, Algorithm())
        if "bounded" in names or names.count("private") > 1:
            with pytest.raises(ValueError, match=r"on its own|around Private"):
                build()
        else:
            moved = summed(build(), [*others, [0, 1000]]) - summed(build(), others)
            assert moved.tolist() == pytest.approx([0, 1], abs=1e-5), names


def test_a_users_wrapper_may_change_neither_the_sum_nor_the_sampling():
    class Peeking(Wrapper):
        def zero(self, state):
            return Kept()

    class AskingAll(Wrapper):
        def __init__(self, inner):
            super().__init__(inner)
            self.chance = 1.0

    sampled = Private(Algorithm(), 1.0, 100, chance=0.1)
    for inner in (sampled, Smoothed(sampled, 0.5), FlowerStrategy(AlgorithmStrategy(sampled), "mine")):
        Stepped(inner, Momentum()).zero({})
        with pytest.raises(ValueError, match="Peeking cannot go around Private"):
            Peeking(inner)
    with pytest.raises(ValueError, match="on its own"):
        private(Peeking(Algorithm()))
    with pytest.raises(ValueError, match="AskingAll cannot change"):
        AskingAll(sampled).zero({})


def test_the_manuals_epsilon_for_changed_rows():
    page = (ROOT / "docs/privacy.md").read_text()
    budgets, changed = (
        list(map(float, re.search(rf"^\| {title}.*?\|(.*)\|$", page, re.MULTILINE)[1].split("|")))
        for title in ("ε for adding", "ε for changing")
    )
    # One device's update can move from one end of the clipping ball to the other.
    assert changed == pytest.approx([closed_form(2 / noise_for(each, 1, DELTA)) for each in budgets], abs=0.05)


def test_a_run_spends_its_budget_and_no_more(run):
    results = run(epsilon=3, fraction=0.5, clients=20, rounds=8, dropout=0.2)
    spent = results.summary["privacy"]
    assert (2.95 < spent["epsilon"] <= 3, spent["delta"]) == (True, DELTA)
    assert results.clients.groupby("round").size().nunique() > 2  # each client is drawn independently
    with pytest.raises(SettingsError, match="budget"):
        resume(results.folder, rounds=9)


def test_a_given_noise_reports_its_epsilon_and_survives_an_update_of_zero(run):
    fridge = {"task": "fridge", "strategy": "fedavg", "partition": "sorted", "local_epochs": 1, "engine": "local"}
    summary = run(fridge, dp_noise=1, clients=4, rounds=4).summary
    assert summary["privacy"]["epsilon"] == pytest.approx(closed_form(2), rel=1e-3)


@pytest.mark.parametrize("strategy", ["median", "krum", "best-local", "bounds-fusion"])
def test_a_rule_that_is_no_sum_is_refused(run, strategy):
    with pytest.raises(SettingsError, match="each update on its own"):
        run(epsilon=8, strategy=strategy)


@pytest.mark.parametrize("split", ["time", "blocks"])
def test_training_rows_reach_the_server_through_the_noisy_sum_alone(run, split):
    from helpers import prepared

    from flwr_iot import Config
    from flwr_iot.clients.training import dense

    frame = small_fleet(5, 1500).assign(mode=lambda frame: np.where(frame.index % 2, "a", "b"))
    first = prepared(Config(**FLEET, data=frame, split=split, epsilon=8, window=12, personal="scale"))
    changed = frame.copy()
    changed.loc[first.split.train, "flow"] += 40
    changed.loc[first.split.train[:50], "mode"] = "secret"
    second = prepared(Config(**FLEET, data=changed, split=split, epsilon=8, window=12, personal="scale"))
    assert first.plan.blueprint.model_dump(exclude={"table"}) == second.plan.blueprint.model_dump(exclude={"table"})
    assert "secret" not in second.plan.blueprint.model_dump_json()
    servers = [dense(setup.servers.x[setup.servers.clients[0].validation]) for setup in (first, second)]
    np.testing.assert_allclose(*servers, atol=1e-6)


def numbers_in(value):
    if isinstance(value, dict | list):
        return [n for each in (value.values() if isinstance(value, dict) else value) for n in numbers_in(each)]
    return [value] * isinstance(value, float)


def test_no_reading_stands_in_the_model(run):
    frame = sensors(4000)
    frame[["heat", "load"]] += np.random.default_rng(0).random((4000, 2)) / 1000
    described = json.loads((run(data=frame).folder / "model.json").read_text())
    assert len(numbers := numbers_in(described)) > 15
    assert not pd.Series(numbers).isin(frame[["heat", "load"]].to_numpy().ravel()).any()


def listed_in_the_manual():
    page = (ROOT / "docs/privacy.md").read_text().partition("## What a client sends")[2].partition("\n## ")[0]
    for row in re.findall(r"^\| `.*", page, re.MULTILINE):
        names, model, extra, metrics = (cell.strip() for cell in row.strip("|").split("|"))
        for name in re.findall(r"`(.+?)`", names):
            yield name, bool(model), extra, set(re.findall(r"`(.+?)`", metrics))


def test_the_manual_lists_what_every_algorithm_sends(run):
    listed = list(listed_in_the_manual())
    assert {name for name, *_ in listed} == {*STRATEGIES, *DETECTORS}
    for name, has_model, extra, metrics in listed:
        plugs.OVERHEARD.clear()
        method = {"unsupervised": True, "detector": name, "window": 4} if name in DETECTORS else {"strategy": name}
        run(FLEET, data=small_fleet(), rounds=1, mods="plugs:overhearing", **method)
        model = {key for key in plugs.OVERHEARD[0][0]["arrays"] if not key.startswith("extra:")}
        extras = model if extra.startswith("For each of the model") else re.findall(r"`(.+?)`", extra)
        for _, reply in plugs.OVERHEARD:
            assert set(reply) == {"arrays", "metrics"}
            assert set(reply["arrays"]) == (model if has_model else set()) | {f"extra:{key}" for key in extras}, name
            assert set(reply["metrics"]) == {"num-examples", "steps", "rebalancing"} | metrics, name


@pytest.mark.parametrize("wrong", [{"noise": -1}, {"clients": 0}, {"chance": 0}, {"chance": 2}, {"clip": 0}], ids=str)
def test_figures_that_no_budget_could_rest_on_are_refused(wrong):
    with pytest.raises(ValueError, match="Private needs"):
        Private(Algorithm(), **{"noise": 1.0, "clients": 10} | wrong)
