"""Algorithms against plain NumPy transcriptions of their papers, and the sums that they rest on."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from helpers import FLEET, flat, plain_sums, prepared, small_fleet
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from transcribing import EPOCHS, PLAIN, RATE, Paper, assert_same

from flwr_iot import Config, predict
from flwr_iot.clients.training import dense
from flwr_iot.evaluation.arms import alone
from flwr_iot.models.mixture import Mixture
from flwr_iot.strategies.sums import ExactSum


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_scaffold(run, fraction):
    paper = Paper(results := run(**PLAIN, strategy="scaffold", fraction=fraction))
    x, c, own = paper.start, 0 * paper.start, np.zeros((4, len(paper.start)))
    for asked in paper.asked:
        ys = np.array([paper.descend(x, i, more=lambda _, i=i, c=c: c - own[i]) for i in asked])
        new = own[asked] - c + (x - ys) / (EPOCHS * RATE)
        x, c = x + (ys - x).mean(axis=0), c + len(asked) / 4 * (new - own[asked]).mean(axis=0)
        own[asked] = new
    assert_same(results.model.weights, x, paper)
    assert results.summary["bytes"] == 2 * run(**PLAIN, strategy="fedavg", fraction=fraction).summary["bytes"]


def test_fednova(run):
    # Equal rows make every batch's gradient the client's, while the clients take 1, 2 and 5 batches an epoch.
    rows = np.repeat([[0.5, 1.0, 3.0], [-1.0, 2.0, 7.0], [2.0, -1.0, 1.5]], [12, 24, 60], axis=0)
    frame = pd.DataFrame(rows, columns=["heat", "load", "watts"]).assign(site=rows[:, 2])
    frame.to_csv(path := run().folder / "three.csv", index=False)
    own = {
        "data": path,
        "client_column": "site",
        "clients": None,
        "partition": None,
        "batch_size": 10,
        "compare": False,
    }
    paper = Paper(results := run(**PLAIN | own, strategy="fednova", split="time", kind="regression"))
    steps, x = np.array([EPOCHS * -(-len(y) // 10) for _, y in paper.data]), paper.start
    for _ in paper.asked:
        directions = np.array([(x - paper.descend(x, i, tau)) / tau for i, tau in enumerate(steps)])
        x = x - (paper.shares @ steps) * (paper.shares @ directions)
    assert len(set(steps)) == 3
    assert_same(results.model.weights, x, paper)
    assert results.rounds["effective_steps"].tolist() == pytest.approx([paper.shares @ steps] * 4)


def test_fedprox_and_ditto(run):
    paper = Paper(
        results := run(**PLAIN | {"rounds": 1}, strategy="fedprox", proximal_mu=2, personal="ditto", set="pull=3")
    )
    x = paper.start
    shared, personal = ([paper.descend(x, i, more=lambda y, mu=mu: mu * (y - x)) for i in range(4)] for mu in (2, 3))
    assert_same(results.model.weights, paper.shares @ shared, paper)
    for client, expected in enumerate(personal):
        assert_same(results.model.personal[str(client)].weights, expected, paper)


def test_fedper_shares_the_body_and_keeps_the_heads(run):
    paper = Paper(results := run(**PLAIN, strategy="fedavg", personal="head"))
    models, body = np.tile(paper.start, (4, 1)), slice(0, -6)
    for _ in paper.asked:
        models = np.array([paper.descend(models[i], i) for i in range(4)])
        models[:, body] = paper.shares @ models[:, body]
    personal = np.array([flat(own.weights) for own in results.model.personal.values()])
    np.testing.assert_allclose(personal[:, body], models[:, body], atol=1e-5)
    assert len(np.unique(personal[:, -1])) == 4


def test_a_client_with_two_models_predicts_their_mean(run, table):
    paper = Paper(results := run(**PLAIN | {"rounds": 1}, strategy="plugs:Twins"))
    setup, shared = prepared(results.config), flat(results.model.weights)
    for client, data in enumerate(setup.clients):
        models = [list(each.values()) for each in Mixture.members(results.model.personal[str(client)].weights)]
        assert_same(dict(enumerate(models[0])), shared, paper)
        assert_same(dict(enumerate(models[1])), paper.descend(shared, client), paper)
        x = dense(setup.rows.x[data.train])
        mean = np.mean([np.maximum(x @ w.T + b, 0) @ v[0] + c for w, b, v, c in models], axis=0)
        expected = results.model.blueprint.centre + results.model.blueprint.spread * mean
        np.testing.assert_allclose(
            predict(results, table, client=str(client)).frame["prediction"][data.train], expected, rtol=1e-5
        )


@plain_sums()
def test_the_covariance_detector_is_mahalanobis_distance(run, table):
    results = run(unsupervised=True, features="heat,load,watts", partition="quantity", rounds=1)
    x = pd.read_csv(table)[["heat", "load", "watts"]].to_numpy()
    train = x[prepared(results.config).split.train]
    precision = np.linalg.inv(np.cov(train.T, ddof=0) + 1e-3 * np.diag(train.var(axis=0)))
    expected = [mahalanobis(row, train.mean(axis=0), precision) ** 2 / 3 for row in x]
    np.testing.assert_allclose(predict(results.folder, table).frame["score"], expected, rtol=2e-3)


@pytest.mark.parametrize("detector", ["covariance", "forecast"])
@plain_sums()
def test_detectors_federate_exactly(run, detector, monkeypatch):
    monkeypatch.setattr("flwr_iot.algorithms.detectors._LEAP_ROOM", 0.0)  # tails are measured device by device
    summary = run(FLEET, data=small_fleet(5, 1200), unsupervised=True, detector=detector, compare=True).summary
    assert summary["comparison"]["federated"] == pytest.approx(summary["comparison"]["pooled"], abs=1e-3)
    assert summary["holdout"]["roc_auc"] > 0.75


def test_own_metrics_get_columns_and_bytes_are_measured(run):
    rounds = run(strategy="plugs:Noisy").rounds
    assert rounds["rate"].tolist() == pytest.approx([0.001] * 3)
    assert rounds[["strategy_steps", "late comer"]].fillna(0).to_numpy().tolist() == [[0, 0], [7, 1.5], [7, 1.5]]
    plain, halved = (
        run(strategy="fedavg", mods=mods, step_seconds=0).summary for mods in (None, "plugs:half_precision")
    )
    assert (halved["bytes_down"], 2 * halved["bytes_up"]) == (plain["bytes_down"], plain["bytes_up"])
    assert halved["simulated_seconds"] == pytest.approx(0.75 * plain["simulated_seconds"])


def test_qfedavg_runs_with_its_arguments_and_keeps_its_metrics(run):
    given = {"strategy": "flwr.serverapp.strategy:QFedAvg", "optimizer": "sgd", "lr": 0.05}
    mild, strong = (run(**given, set={"q": q}) for q in (0.0, 5.0))
    assert not np.allclose(flat(mild.model.weights), flat(strong.model.weights))
    assert mild.rounds["train_loss"].is_monotonic_decreasing


@pytest.mark.parametrize(
    "more",
    [{"strategy": "best-local"}, {"poison": 0.3}, {"dp_noise": 0.01}, {"strategy": "scaffold", "personal": "ditto"}],
    ids=range(4),
)
def test_the_cohort_trainer_gives_the_fused_trainers_run(run, more):
    given = {
        "partition": "quantity",
        "optimizer": "sgd",
        "lr": 0.05,
        "local_epochs": 1,
        "hidden": "8",
        "rounds": 2,
    } | more
    fused, stacked = (run(**given, trainer=name) for name in ("fused", "cohort"))
    np.testing.assert_allclose(flat(stacked.model.weights), flat(fused.model.weights), atol=2e-4)
    assert stacked.rounds["bytes"].equals(fused.rounds["bytes"])


@given(st.integers(0, 999), st.integers(1, 30))
def test_an_exact_sum_ignores_grouping_and_is_nearly_the_true_one(seed, count):
    rng = np.random.default_rng(seed)
    vectors = (rng.normal(size=(count, 5)) * 10.0 ** rng.integers(-12, 12, (count, 1))).astype(np.float32)
    factors = rng.uniform(0.1, 1e6, count)

    def total(groups):
        whole = ExactSum()
        for group in groups:
            part = ExactSum()
            for index in group:
                part.add(vectors[index], factors[index], float(np.abs(vectors[index]).max()))
            whole.merge(pickle.loads(pickle.dumps(part)))
        return whole.total(5)

    one = total([range(count)])
    assert one.tobytes() == total(np.array_split(rng.permutation(count), rng.integers(1, 6))).tobytes()
    true = [
        float(sum(Fraction(float(v)) * Fraction(f) for v, f in zip(column, factors, strict=True)))
        for column in vectors.T
    ]
    np.testing.assert_allclose(one, true, rtol=0, atol=1e-9 * np.abs(vectors * factors[:, None]).max())


def test_personal_auto_keeps_the_global_model_where_devices_are_alike_and_leaves_it_where_they_differ(run):
    rng = np.random.default_rng(0)
    load, device = rng.normal(size=4000), np.repeat(list("abcd"), 1000)
    frame = pd.DataFrame(
        {"load": load, "device": device, "label": np.where(device == "d", -load, load) + rng.normal(0, 0.2, 4000)}
    )
    results = run(FLEET, data=frame, rounds=15)
    assert "d" in results.summary["personal_models"]
    assert max(client["holdout"]["mae"] for client in results.summary["per_client"]) < 0.25
    alike = run(FLEET, data=frame.assign(label=load + rng.normal(0, 0.2, 4000)), rounds=40)
    assert len(alike.summary["personal_models"]) <= 2


def test_a_devices_second_model_owes_nothing_to_the_fleet(run):
    rng = np.random.default_rng(0)
    load, device = rng.normal(size=20_000), np.repeat(list("abcde"), 4000)
    label = np.where(device == "e", 3 * np.abs(load), load) + rng.normal(0, 0.05, len(load))
    frame = pd.DataFrame({"load": load, "device": device, "label": label})
    settings = FLEET | {"data": frame, "rounds": 1, "window": 0, "lr": 0.002}
    ours, setup = run(settings).model, prepared(Config(**settings))
    theirs = alone(setup.federation, setup.rows, [4], setup.rows)[4]
    assert not np.allclose(flat(ours.weights), flat(theirs.shared.weights))
    own = [ours.personal["e"], theirs.personal[4]]
    seconds = [(Mixture.members(m.weights)[-1] if m.family.name == "mixture" else m.weights).values() for m in own]
    assert all(map(np.array_equal, *seconds))
