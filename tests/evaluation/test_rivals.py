"""Going alone is the best that a device can do by itself."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import small_fleet
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, QuantileRegressor

import flwr_iot
from flwr_iot.algorithms.linear_fit import as_network, fit_linear
from flwr_iot.device import device as device_module
from flwr_iot.evaluation.answers import Answers, measured_apart
from flwr_iot.evaluation.trees import Boosting, fit_trees
from flwr_iot.evaluation.verdict import Tested as Kind
from flwr_iot.evaluation.verdict import judge
from flwr_iot.models.network import Network
from flwr_iot.reports.scores import comparison_table
from flwr_iot.tasks import TASKS

DEVICES = {"target": "y", "client_column": "device", "engine": "local", "rounds": 5}
REGRESS, DETECT = TASKS["regress"](), TASKS["detect"](classes=2)


def devices(target, count=4, rows=500):
    rng, device = np.random.default_rng(0), np.repeat(np.arange(count), rows)
    frame = pd.DataFrame(rng.normal(size=(len(device), 3)), columns=list("abc")).assign(device=device)
    return frame.assign(y=target(frame) + rng.normal(0, 0.1, len(frame)))


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_linear_model_is_scikit_learns_and_a_network_can_hold_it(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 4)).astype(np.float32)
    y = x @ [1, -2, 0, 0.5] + rng.standard_t(2, 600)
    y = np.searchsorted([0, 1.5][: classes - 1], y) if classes else y
    fitted = fit_linear(x, y, classes)
    family = Network((4, 8, 6, fitted.shape[1]))
    outputs = family.outputs(as_network(fitted, family.initial_weights(rng)), x, np.arange(600))
    theirs = (
        LogisticRegression().fit(x, y).decision_function(x)
        if classes
        else QuantileRegressor(alpha=0).fit(x, y).predict(x)
    )
    assert np.abs(outputs.squeeze() - theirs).mean() < 0.05


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_the_boosted_trees_are_scikit_learns(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 6)).astype(np.float32)
    x[:, 3], x[:, 4], x[:, 5] = rng.random(4000) > 0.01, rng.integers(5, size=4000), 7
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] - 3 * x[:, 3] + x[:, 4] + rng.normal(0, 0.2, 4000)
    y = np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y) if classes else y
    ridge = float(classes > 0)
    ours = fit_trees(x[:3200], y[:3200], classes, Boosting(15, 0.25, 12, 20, 64, ridge)).outputs(x[3200:]).squeeze()
    settings = {"max_iter": 15, "learning_rate": 0.25, "max_leaf_nodes": 12, "max_bins": 64, "l2_regularization": ridge}
    if classes:
        theirs = HistGradientBoostingClassifier(**settings).fit(x[:3200], y[:3200]).decision_function(x[3200:])
        ours, theirs = (each - each.mean(axis=1, keepdims=True) if classes > 2 else each for each in (ours, theirs))
    else:
        theirs = HistGradientBoostingRegressor("absolute_error", **settings).fit(x[:3200], y[:3200]).predict(x[3200:])
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_boosted_trees_learn_a_target_that_is_mostly_its_lowest():
    x = np.random.default_rng(0).normal(size=(2000, 2)).astype(np.float32)
    y = np.maximum(x[:, 0] - 0.5, 0)
    errors = fit_trees(x, y, 0, Boosting(25, 0.25, 8, 20, 64, 0.0)).outputs(x)[:, 0] - y
    assert np.abs(errors).mean() < 0.1 * y.mean()


def test_a_device_trains_its_own_network_once_for_all_arms(run, monkeypatch):
    trained, train = [], device_module.own_network

    def noted(local, like):
        trained.append((local.client.seed, local.id))
        return train(local, like)

    monkeypatch.setattr(device_module, "own_network", noted)
    summary = run(DEVICES, data=devices(lambda frame: frame["a"] + frame["b"]), split="time").summary
    assert summary["comparison"].keys() == {"federated", "alone", "pooled"}
    assert sorted(client for seed, client in trained if seed == 0) == [0, 1, 2, 3]


@pytest.mark.parametrize("personal", ["none", "scale"])
def test_copying_a_column_is_a_rival_and_the_table_lists_them_all(run, personal):
    frame = devices(lambda frame: 50 * frame["b"] + 9 * frame["device"]).assign(
        b=lambda f: 50 * f["b"] + 9 * f["device"]
    )
    results = run(DEVICES, data=frame, personal=personal)
    summary, tested = results.summary, frame.iloc[pd.read_csv(results.folder / "holdout.csv")["row"]]
    assert summary["rivals"]["best_column"]["mae"] == pytest.approx((tested["b"] - tested["y"]).abs().mean(), rel=1e-3)
    assert summary["comparison"]["alone"]["mae"] < 0.09
    assert summary["verdict"] == "alone"
    shown = {label.strip(): float(mae) for label, mae, *_ in comparison_table(summary).rows}
    for name, label in {"constant": "constant", "boosted_trees": "boosted trees", "linear": "linear"}.items():
        assert summary["rivals"][name].keys() == summary["holdout"].keys()
        assert shown[f"alone: {label}"] == pytest.approx(summary["rivals"][name]["mae"], abs=0.06)


def test_a_device_that_joins_keeps_its_own_linear_model(run):
    frame = devices(lambda frame: np.where(frame["device"] == 3, -5, 5) * frame["a"])
    assert run(DEVICES, data=frame, compare=False).summary["per_client"][3]["holdout"]["mae"] < 0.1


def test_a_new_device_borrows_from_one_like_it(run):
    frame = devices(lambda frame: np.where(frame["device"] % 2, 1, -1) * frame["a"], count=8, rows=200)
    frame["c"] += 6 * (frame["device"] % 2)
    new = frame["device"] >= 6
    summary = run(DEVICES, data=frame[~new], test_data=frame[new], split="blocks").summary
    assert summary["comparison"]["alone"]["mae"] < 0.15


def test_personal_alone_hands_over_each_devices_model(run):
    frame = small_fleet(4, 2500)
    results = run(DEVICES, data=frame, target="label", personal="alone", rounds=2, window=36)
    held = pd.read_csv(results.folder / "holdout.csv")
    assert "distance" in {own.family.name for own in results.model.personal.values()}
    assert results.holdout["f1"] > max(0.6, results.summary["global_model"]["f1"])
    predicted = flwr_iot.predict(results.folder, frame).frame
    assert (predicted["prediction"].astype(int).to_numpy()[held["row"]] == held["predicted"]).all()


def test_a_device_that_joins_keeps_its_detector_for_faults_that_nobody_has_seen(run):
    frame = devices(lambda frame: 0, count=3, rows=2000)
    age = frame.groupby("device").cumcount()
    frame["y"] = (age % 25 < 3).astype(int)
    novel = (frame["device"] == 2) & (age > 1530)
    frame["a"] += 9 * frame["y"] * ~novel
    frame["b"] += 12 * frame["y"] * novel * (-1) ** age
    results = run(DEVICES, data=frame, window=0, split="time", compare=False)
    assert results.model.personal["2"].family.name == "distance"
    assert results.summary["per_client"][2]["holdout"]["f1"] > 0.9


def test_under_privacy_the_global_model_has_a_row_of_its_own(run):
    summary = run(DEVICES, data=devices(lambda frame: frame["a"]), epsilon=1, compare=False).summary
    assert summary["global_model"]["mae"] > 2 * summary["holdout"]["mae"]
    assert "The private global model by itself" in [row[0] for row in comparison_table(summary).rows]


def answers(y, predicted, scores=None, count=4):
    rows, device = np.arange(len(y)), np.repeat(np.arange(count), len(y) // count)
    guess = np.full(len(y), float(np.median(y) > 0.5))
    breaks, scores = np.diff(device, prepend=-1) > 0, predicted if scores is None else scores
    return Answers(
        rows, rows, rows, rows, rows >= 0, y, guess, guess, device, device, breaks, scores, 0 * y, 0 * y, predicted
    )


def judged(gain, other_seeds=(), shares=1.0):
    rng = np.random.default_rng(0)
    y, errors = rng.normal(0, 10, 4000), rng.normal(size=4000)

    def with_gain(gain):
        return answers(y, y + errors * (1 - gain * np.repeat(shares * np.ones(4), 1000)))

    arms, names = {"federated": with_gain(gain), "alone": with_gain(0)}, list("abcd")
    return judge(REGRESS, arms, names, Kind(True, False), rng, lambda number: with_gain(other_seeds[number - 1]))


@pytest.mark.parametrize(
    ("gain", "other_seeds", "verdict"),
    [
        (0.01, (), "no-difference"),
        (-0.01, (), "no-difference"),
        (0.03, (0.03, 0.01), "no-difference"),
        (0.03, (0.04, 0.025), "federate"),
        (0.2, (), "federate"),
        (-0.2, (), "alone"),
    ],
)
def test_a_gain_must_be_worth_having_and_outlast_other_seeds(gain, other_seeds, verdict):
    assert judged(gain, other_seeds)["verdict"] == verdict


def test_the_verdict_names_a_device_that_supplies_most_of_the_gain():
    found = judged(0.5, shares=np.array([0.05, 0.05, 0.85, 0.05]))
    assert found["verdict_detail"]["main_gainer"] == {"name": "c", "share": pytest.approx(0.85, abs=0.02)}
    assert judged(0.5)["verdict_detail"]["main_gainer"] is None


def test_a_useful_detector_has_learnt_though_always_alarming_has_the_higher_f1():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.random(200) < 0.9, 20).astype(float)
    found = answers(y, (rng.random(len(y)) < np.where(y, 0.7, 0.01)).astype(np.int64))
    assert found.measure(DETECT)["f1"] < DETECT.measure(y, found.trivial.astype(int))["f1"]
    found = replace(found, trivial=found.trivial.astype(int), own_trivial=found.trivial.astype(int))
    assert judge(DETECT, {"federated": found}, list("abcd"), Kind(True, False), rng)["verdict"] is None


def test_scores_on_different_scales_are_not_ranked_together():
    y = np.tile([0.0, 1.0], 200)
    found = answers(y, y.astype(np.int64), scores=y + np.repeat([0, 10, 20, 30], 100))
    assert measured_apart(DETECT, found)["roc_auc"] == 1 > found.measure(DETECT)["roc_auc"] + 0.3
