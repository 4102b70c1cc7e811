"""The verdict, and the three-way comparison behind it."""

import numpy as np
import pandas as pd
import pytest
from helpers import real, small_fleet
from sklearn.metrics import mean_absolute_error

DEVICES = {"target": "y", "client_column": "device", "engine": "local", "rounds": 15}


def walks(seed, run_length, devices=4, rows=1200):
    """Random walks, with labels that come in runs and have nothing to do with them."""
    rng = np.random.default_rng(seed)
    readings = rng.normal(size=(devices, rows, 3)).cumsum(axis=1).reshape(-1, 3)
    labels = np.cumsum(rng.random(devices * rows) < 1 / run_length) % 2
    return pd.DataFrame(readings, columns=list("abc")).assign(y=labels, device=np.arange(len(labels)) // rows)


def lines(slopes, rows, inputs=6):
    """Each device's target is its own slope times a curve of its readings."""
    rng, device = np.random.default_rng(0), np.repeat(np.arange(len(slopes)), rows)
    x = rng.normal(size=(len(device), inputs))
    y = np.asarray(slopes)[device] * np.abs(x).sum(axis=1) + rng.normal(0, 0.1, len(device))
    return pd.DataFrame(x).add_prefix("x").assign(y=y, device=device)


def test_random_walks_teach_nothing(run):
    summaries = [
        run(DEVICES, data=walks(seed, (30, 100, 300)[seed % 3]), rounds=4, compare=seed < 12).summary
        for seed in range(36)  # one seed's AUC has a deviation of 0.2
    ]
    assert sum(summary["verdict"] == "nothing-learnt" for summary in summaries[:12]) >= 11
    assert np.mean([summary["holdout"]["roc_auc"] or 0.5 for summary in summaries]) == pytest.approx(0.5, abs=0.1)
    assert run(DEVICES, data=walks(0, 100), split="random", compare=False).holdout["roc_auc"] > 0.75


def test_incidents_that_come_like_clockwork_are_still_learnt(run):
    frame = walks(0, 50).assign(y=lambda frame: (frame.index % 40 < 8).astype(int))
    frame["a"] = 5 * frame["y"] + np.random.default_rng(0).normal(size=len(frame))
    assert run(DEVICES, data=frame).summary["verdict"] != "nothing-learnt"


def test_small_alike_devices_should_federate(run):
    summary = run(DEVICES, data=lines([1] * 20, 100), rounds=40).summary
    assert summary["verdict"] == "federate"
    assert 0 < summary["verdict_detail"]["interval"][0] < summary["verdict_detail"]["difference"]
    assert summary["verdict_text"].startswith("These devices should federate")


def test_unlike_devices_should_train_alone_unless_each_may_keep_a_model(run):
    frame = lines([1, -1, 2, -2], 2000, inputs=2)
    results = run(DEVICES, data=frame, personal="none")
    summary, held = results.summary, pd.read_csv(results.folder / "holdout.csv")
    assert (summary["verdict"], len(summary["verdict_detail"]["lose"])) == ("alone", 4)
    assert summary["comparison"]["federated"] == summary["holdout"]
    assert summary["comparison"]["alone"]["mae"] < 0.2 * summary["comparison"]["pooled"]["mae"]
    by_hand = [mean_absolute_error(own["actual"], own["predicted"]) for _, own in held.groupby(held["row"] // 2000)]
    assert [client["holdout"]["mae"] for client in summary["per_client"]] == pytest.approx(by_hand)
    assert run(DEVICES, data=frame).holdout["mae"] < 0.2 * summary["holdout"]["mae"]


def test_pooled_is_the_run_with_one_client(run):
    same = {"data": lines([1, 1, 1], 300), "personal": "none", "local_epochs": 1, "hidden": "8", "quantiles": False}
    pooled = run(DEVICES, **same).summary["comparison"]["pooled"]
    assert run(DEVICES, **same, clients=1).holdout["mae"] == pytest.approx(pooled["mae"], rel=0.02)


def test_without_labels_no_accuracy_is_claimed(run):
    frame = small_fleet().drop(columns="label")
    summary = run({"client_column": "device", "engine": "local"}, data=frame, unsupervised=True).summary
    assert (summary["verdict"], summary["comparison"], set(summary["holdout"].values())) == (None, None, {None})
    assert (summary["alarms"]["incidents"], summary["alarms"]["false_alarm_rate"]) == (None, None)


def test_servers_with_one_model_for_all_should_train_alone(run):
    servers = {"data": real("power/servers.csv"), "target": "power", "features": "cpu,network", "engine": "local"}
    assert run(servers, client_column="server", personal="none").summary["verdict"] == "alone"
