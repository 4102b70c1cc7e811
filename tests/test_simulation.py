"""Whole runs in this process: what they learn, write and say."""

import json
import logging
import random

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, model_bytes, prepared, real, sensors, small_fleet

from flwr_iot import Config, DataError, RunFailedError, SettingsError, simulate
from flwr_iot.algorithms.catalogue import STRATEGIES
from flwr_iot.clients import REBALANCERS
from flwr_iot.device.cohort import Cohort
from flwr_iot.seeds import generator
from flwr_iot.strategies import Payload

LOCAL = {"engine": "local"}


def flat(results):
    return np.concatenate([array.ravel() for array in results.model.weights.values()])


def test_the_folder_is_as_documented_and_its_settings_repeat_the_run(table, tmp_path):
    rows = []
    results = simulate(Config(**SMALL, data=table, strategy="fedavg", out=tmp_path / "a"), on_round=rows.append)
    assert {"config.toml", "rounds.csv", "summary.json", "model.safetensors", "report.html"} <= {
        path.name for path in results.folder.iterdir()
    }
    assert list(results.rounds)[:6] == ["round", "seconds", "accuracy", "precision", "recall", "f1"]
    assert results.rounds["f1"].tolist() == [row["f1"] for row in rows]
    summary = json.loads((results.folder / "summary.json").read_text())
    assert summary["rows"] == {"total": 900, "train": 720, "global_test": 90, "holdout": 90}
    assert (summary["synthetic"], summary["client_rows"], summary["unseen"]["rows"]) == (False, [180] * 4, 90)
    assert summary["classes"] == sensors()["state"].value_counts().to_dict()
    assert summary["steps"] == 3 * 10 * sum(-(-2 * max(counts) // 100) for counts in summary["client_classes"])
    assert model_bytes(simulate(results.config.but(out=tmp_path / "b")).folder) == model_bytes(results.folder)


def test_a_round_of_fedavg_is_the_mean_of_the_local_models_by_rows(run):
    results = run(strategy="fedavg", partition="hetero", rounds=1)
    setup = prepared(results.config.but(trainer="torch"))
    cohort, start = (
        Cohort(setup.federation, setup.rows),
        setup.federation.family.initial_weights(generator(0, "weights")),
    )
    turns = [cohort.device(each).take_turn(Payload(start), {"server-round": 1}, {}) for each in range(4)]
    models = [np.concatenate(list(turn.update.weights.values()), axis=None) for turn in turns]
    np.testing.assert_allclose(
        flat(results), np.average(models, axis=0, weights=results.summary["client_rows"]), atol=2e-3
    )
    assert np.abs(flat(results) - np.mean(models, axis=0)).max() > 5e-3


@pytest.mark.parametrize(
    ("strategy", "target"),
    [
        (strategy, target)
        for strategy in STRATEGIES
        for target in ("state", "level", "watts")
        if target != "watts" or strategy not in ("fedlc", "fedproto")  # they need classes
    ],
)
def test_every_strategy_learns_every_kind_of_target(run, strategy, target):
    results = run(strategy=strategy, target=target, rounds=12, clients=5, local_epochs=5)
    assert results.holdout["mae"] < 8 if target == "watts" else results.holdout["f1"] > 0.7


@pytest.mark.parametrize(("target", "metric", "best"), [("state", "accuracy", "max"), ("watts", "mae", "min")])
def test_best_local_sends_the_winners_model(run, target, metric, best):
    results = run(strategy="best-local", target=target, partition="skewed")
    scores = results.clients.pivot(index="round", columns="client", values="score")
    assert results.rounds[metric].tolist() == scores.agg(best, axis=1).tolist()
    assert results.rounds[metric].tolist() == [scores.loc[row.round, row.winner] for row in results.rounds.itertuples()]


BY_DEVICE = {
    "data": small_fleet(4, 1000),
    "target": "label",
    "features": None,
    "clients": None,
    "client_column": "device",
}


@pytest.mark.parametrize(
    "changes",
    [
        {"target": "watts"}, {}, {"target": "level"}, {"autoencoder": True}, {"strategy": "best-local"},
        {"patience": 1}, {"split": "time", "window": 0}, BY_DEVICE | {"compare": False},
    ],
    ids=range(8),
)  # fmt: skip
def test_the_hold_out_decides_nothing(run, changes):
    """Of its labels, a split reads only how many there are of each, so that the test is a fair one."""
    frame, target = changes.get("data", sensors()).copy(), changes.get("target", "state")
    first = run(**changes | {"data": frame})
    held = pd.read_csv(first.folder / "holdout.csv")
    frame.loc[held["row"], "heat" if "heat" in frame else "flow"] += 9
    if first.summary["split"] != "random" or target == "watts":  # a random split deals each class out by itself
        for _, own in held.groupby("client" if "device" in frame else 0 * held["row"]):
            frame.loc[own["row"], target] = frame.loc[own["row"], target].to_numpy()[::-1]
    second = run(**changes | {"data": frame})
    for name in ("model.safetensors", "model.json"):  # which holds the threshold and the encoding
        assert (second.folder / name).read_bytes() == (first.folder / name).read_bytes()
    assert second.holdout != first.holdout


def test_validation_rows_are_never_trained_on(run):
    """The clients are unlike, so that bounding has long updates to judge."""
    frame, settings = (
        sensors(),
        {"target": "watts", "keep_best": False, "partition": "quantity", "clients": 8, "rounds": 6},
    )
    first = run(data=frame, **settings, split="random")
    assert max(first.summary["held_back"]) > 0.1
    frame.loc[prepared(first.config.but(data=frame)).split.validation, ["watts", "heat"]] += 50
    assert model_bytes(run(data=frame, **settings, split="random").folder) == model_bytes(first.folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"holdout": 0}, "selected on"),
        ({"strategy": "best-local", "rebalance": "none", "lr": 1e-4, "optimizer": "sgd"}, "finds no anomaly"),
        ({"clients": 60, "rebalance": "smote"}, "too few rows of a class"),
        ({"partition": "sorted", "rebalance": "random"}, "held one class"),
        ({"partition": "dirichlet", "alpha": 0.01, "clients": 30}, "had no rows"),
        ({"exchange": 4, "partition": "sorted", "sort_by": "load"}, "raw rows with one another"),
    ],
)
def test_the_run_says_what_happened(run, changes, words):
    summary = run(**changes).summary
    assert words in " ".join(summary["findings"] + summary["events"])


def test_the_client_fraction(run):
    results = run(clients=100, fraction=0.29, local_epochs=1)
    asked = results.clients.groupby("round")["client"].apply(frozenset)
    assert (set(map(len, asked)), asked.nunique()) == ({29}, 3)


def test_a_run_follows_its_seed_and_leaves_the_global_generators_alone(run):
    noisy = {"strategy": "fedavg", "fraction": 0.5, "dp_noise": 0.1}
    before = random.getstate(), np.random.get_state()[1].tolist()
    first = run(**noisy)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    np.random.random(), random.random()
    assert model_bytes(run(**noisy).folder) == model_bytes(first.folder) != model_bytes(run(**noisy, seed=1).folder)


@pytest.mark.parametrize("side", ["server", "client"])
def test_differential_privacy_clips_and_adds_noise(run, side):
    clipped, noisy = (run(strategy="fedavg", rounds=1, dp_noise=noise, dp_clip=0.01, dp_side=side) for noise in (0, 2))
    start = np.concatenate(
        list(prepared(clipped.config).federation.family.initial_weights(generator(0, "weights")).values()), axis=None
    )
    assert 0.001 < np.linalg.norm(flat(clipped) - start) <= 0.01001
    assert np.std(flat(noisy) - flat(clipped)) == pytest.approx(2 * 0.01 / 4, rel=0.05)


def test_fedprox_holds_clients_back(run):
    free, held, still = (
        flat(run(rounds=1, **more))
        for more in (
            {"strategy": "fedavg"},
            {"strategy": "fedprox", "proximal_mu": 10},
            {"strategy": "fedavg", "lr": 1e-12},
        )
    )
    assert np.linalg.norm(held - still) < 0.5 * np.linalg.norm(free - still)


def test_a_users_model_keeps_its_integer_buffer_under_flowers_strategy(run):
    weights = run(
        model="plugs:normalised", strategy="flwr.serverapp.strategy:FedAvg", rebalance="none", batch_size=179
    ).model.weights
    assert (weights["1.num_batches_tracked"].dtype, weights["1.num_batches_tracked"]) == (np.int64, 3 * 10 * 2)


def test_an_autoencoder_never_sees_an_anomaly_and_finds_them(run):
    rng = np.random.default_rng(0)
    base, odd = rng.normal(size=(1500, 1)), rng.random(1500) < 0.1
    frame = pd.DataFrame(
        base + rng.normal(size=(1500, 4)) * np.where(odd, 1.5, 0.05)[:, None], columns=list("abcd")
    ).assign(y=odd)
    changes = {"data": frame, "target": "y", "features": None, "autoencoder": True}
    assert not any(odd[rows].any() for rows in prepared(Config(**SMALL | changes)).rows.trained.values())
    assert run(**changes, rounds=30).holdout["f1"] > 0.85


def test_fusion_helps_clients_that_hold_their_own_ranges(run):
    load = np.random.default_rng(0).uniform(0, 100, 2000)
    shared = {
        "data": pd.DataFrame({"load": load, "y": np.sin(load / 8)}),
        "target": "y",
        "features": None,
        "partition": "sorted",
        "sort_by": "load",
        "local_epochs": 30,
    }
    assert (
        run(**shared, strategy="bounds-fusion").holdout["mae"] < 0.5 * run(**shared, strategy="fedavg").holdout["mae"]
    )


class TestFaults:
    def test_slow_devices_are_late_on_the_virtual_clock(self, run):
        results = run(slow_devices=0.25, step_seconds=1, round_timeout=100, bandwidth=1e12)
        (slow,), steps = results.summary["faulty_clients"]["slow_devices"], 5 * 12
        assert results.summary["attendance"]["late"] == [3 * (client == slow) for client in range(4)]
        assert set(results.clients["simulated_seconds"]) == {steps, 10 * steps}
        assert results.summary["simulated_seconds"] == 300

    def test_a_slow_link_takes_the_time_of_its_bytes(self, run):
        results = run(slow_links=1, step_seconds=0, bandwidth=1000, rounds=1)
        assert results.summary["simulated_seconds"] == pytest.approx(2 * 4 * flat(results).size / 1000 * 10)

    @pytest.mark.parametrize("strategy", ["fedavg", "median"])
    def test_too_few_updates_leave_the_model_as_it_was(self, run, strategy, caplog):
        rounds = run(dropout=0.4, min_updates=3, rounds=12, strategy=strategy).rounds
        assert rounds["updated"].tolist() == (rounds["took_part"] >= 3).tolist()
        assert (rounds["loss"].diff() == 0)[1:].tolist() == (rounds["updated"] == 0)[1:].tolist()
        assert caplog.text.count("left the model as it was") == 1

    def test_robust_strategies_withstand_poison_and_fedavg_does_not(self, run):
        scores = {
            name: run(strategy=name, poison=0.25, clients=8, rounds=10).holdout["roc_auc"]
            for name in ("fedavg", "median", "best-local")
        }
        assert scores.pop("fedavg") < 0.6 < 0.95 < min(scores.values())

    @pytest.mark.parametrize("strategy", ["trimmed-mean", "krum"])
    def test_robust_rules_defend_four_clients_against_one(self, run, strategy):
        assert run(strategy=strategy, target="watts", poison=0.25, rounds=15, local_epochs=5).holdout["mae"] < 8

    def test_faults_strike_only_clients_that_have_rows(self, run):
        summary = run(partition="dirichlet", alpha=0.01, clients=30, poison=0.2, slow_links=0.5, rounds=1).summary
        struck = summary["faulty_clients"]["poison"] + summary["faulty_clients"]["slow_links"]
        assert summary["clients_without_rows"] > 10
        assert struck
        assert all(summary["client_rows"][client] for client in struck)

    def test_flipped_labels_teach_the_opposite(self, run):
        assert run(flip_labels=1, strategy="fedavg").holdout["roc_auc"] < 0.1

    def test_a_client_that_raises_is_reported_once_with_its_traceback(self, run, caplog):
        with caplog.at_level(logging.WARNING):
            results = run(mods="plugs:second_raises")
        assert caplog.text.count("in second_raises") == 1
        assert results.summary["attendance"]["rejected"] == [0, 3, 0, 0]
        assert results.clients["cause"][1] == "OSError: the sensor is on fire"

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"mods": "plugs:all_raise"}, "No client succeeded in round 1: OSError: the sensor is on fire"),
            ({"mods": "plugs:all_raise", "fraction": 0.25, "rounds": 50}, "No client succeeded in round 5"),
            ({"strategy": "fedavg", "target": "watts", "optimizer": "sgd", "lr": 1e5}, "diverged"),
            ({"strategy": "fedavg", "target": "watts", "server_lr": 1000, "rounds": 20}, "diverged"),
            ({"strategy": "plugs:Broken"}, "(?s)plugs:Broken failed in server_step.*the variate"),
            ({"round_timeout": 1e-9}, "nothing was learnt"),
        ],
    )
    def test_a_hopeless_run_stops_with_its_cause(self, run, changes, cause):
        with pytest.raises(RunFailedError, match=cause):
            run(**changes)


def test_patience_stops_early_and_keeps_the_best_round(run):
    stopped = run(strategy="fedavg", target="watts", lr=0.03, patience=3, rounds=200)
    best = int(stopped.rounds["mae"].idxmin()) + 1
    assert (stopped.summary["final_round"], len(stopped.rounds)) == (best, best + 3)
    assert model_bytes(stopped.folder) == model_bytes(
        run(strategy="fedavg", target="watts", lr=0.03, rounds=best).folder
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "best_local"}, "Did you mean 'best-local'"),
        ({"top_k": 2}, "--top-k needs --strategy best-local"),
        ({"target": "watts", "rebalance": "smote"}, "needs classes"),
        ({"select_by": "mae"}, "not a metric of this target"),
        ({"clients": 5000}, "cannot be shared among 5,000"),
        ({"client_column": "site"}, "names 3 clients"),
        ({"min_updates": 5}, "more than the 4 clients"),
        ({"hidden": "16000,16000"}, "the limit is 50,000,000"),
        ({"model": "plugs:nothing"}, "Cannot load plugs:nothing"),
        ({"model": "plugs:too_wide"}, "has 3 outputs"),
        ({"strategy": "plugs:waits_for_ever"}, "would wait for ever"),
        ({"strategy": "flwr.server.strategy:FedAvg"}, "flwr.serverapp.strategy.Strategy|Cannot build"),
    ],
)
def test_bad_settings_are_refused_before_a_folder_is_made(run, tmp_path, changes, message):
    with pytest.raises((SettingsError, DataError), match=message):
        run(**changes)
    assert not list(tmp_path.iterdir())


def test_a_run_never_overwrites(run, tmp_path, monkeypatch):
    with pytest.raises(SettingsError, match="never overwrites"):
        run(out=run().folder)
    monkeypatch.chdir(tmp_path)
    assert run(out=None).folder != run(out=None).folder


class TestRealData:
    @pytest.mark.parametrize("strategy", ["fedavg", "best-local"])
    def test_heterogeneous_modbus(self, run, strategy):
        summary = run(
            LOCAL, data=real("ton_iot/Train_Test_IoT_Modbus.csv"), strategy=strategy, partition="hetero", rounds=25
        ).summary
        assert summary["holdout"]["f1"] >= 0.85
        assert "unseen rows is far lower" in summary["findings"][0]

    def test_four_power_clients_come_near_centralised(self, run):
        path = real("power/power.csv")
        federated, pooled = (
            np.mean(
                [run(LOCAL, data=path, strategy="fedavg", clients=count, seed=seed).holdout["mae"] for seed in range(5)]
            )
            for count in (4, 1)
        )
        assert federated <= 1.1 * pooled

    def test_gps_tracker_by_default(self, run):
        assert (
            run(
                LOCAL, data=real("ton_iot/Train_Test_IoT_GPS_Tracker.csv"), clients=5, rounds=15, split="random"
            ).holdout["f1"]
            >= 0.85
        )

    @pytest.mark.parametrize("rebalance", REBALANCERS)
    def test_motes_without_anomalies(self, run, rebalance):
        summary = run(
            LOCAL,
            data=real("wsn/single_hop.csv"),
            target="label",
            client_column="mote_id",
            split="random",
            compare=False,
            rebalance=rebalance,
            rounds=2,
        ).summary
        assert summary["rebalancing"]["one_class"]["clients"] == (0 if rebalance == "none" else 2)

    def test_power_by_server(self, run):
        summary = run(LOCAL, data=real("power/servers.csv"), client_column="server", rounds=10, compare=False).summary
        assert len(summary["client_rows"]) == 4
        assert summary["holdout"]["mae"] < summary["baseline"]["mae"]
