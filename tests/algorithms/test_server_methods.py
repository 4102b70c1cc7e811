"""FedBuff, HierFAVG, IFCA and Oort against plain NumPy transcriptions of their papers."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import FLEET, flat, model_bytes, small_fleet
from transcribing import EPOCHS, PLAIN, Paper, assert_same

from flwr_iot import SettingsError
from flwr_iot.algorithms import FedBuff
from flwr_iot.device.cohort import Cohort
from flwr_iot.engines.pool import LocalPool
from flwr_iot.seeds import generator

MODEL_BYTES = 4 * (2 * 5 + 5 + 5 + 1)
ONE_IS_SLOW = {"slow_devices": 0.25, "slowdown": 2.7, "step_seconds": 1}


def seconds_of(results, clients=4):
    slow = results.summary["faulty_clients"]["slow_devices"]
    return np.array([EPOCHS * (2.7 if client in slow else 1) + 2 * MODEL_BYTES / 1e6 for client in range(clients)])


def test_fedbuff(run):
    paper = Paper(results := run(**PLAIN | ONE_IS_SLOW | {"rounds": 9}, strategy="fedbuff", set="buffer=2"))
    x, now, under_way, idle, seconds = paper.start, 0.0, [], range(4), seconds_of(results)
    times, versions = [], []
    for step in range(1, 10):
        under_way += [(now + seconds[i], step, i, paper.descend(x, i) - x) for i in idle]
        under_way.sort(key=lambda each: each[:3])
        buffer, under_way = under_way[:2], under_way[2:]
        now, idle = buffer[-1][0], [i for _, _, i, _ in buffer]
        changes = [change / np.sqrt(1 + step - version) for _, version, _, change in buffer]
        x = x + np.average(changes, axis=0, weights=paper.shares[idle])
        times.append(now)
        versions += sorted([step, i, version] for _, version, i, _ in buffer)
    assert_same(results.model.weights, x, paper)
    assert results.rounds["simulated_seconds"].cumsum().tolist() == pytest.approx(times)
    assert results.clients[["round", "client", "version"]].to_numpy().tolist() == versions
    assert results.rounds["staleness"].max() > 1
    assert results.summary["bytes"] == 9 * 2 * 2 * MODEL_BYTES


@pytest.mark.parametrize("more", [{}, {"preset": "recipe", "bound": False, "fraction": 0.5}], ids=["papers", "recipe"])
def test_a_buffer_of_all_and_one_edge_round_are_fedavg(run, more):
    given = {"partition": "quantity", "clients": 6, **more}
    plain = run(**given, strategy="fedavg")
    buffered = run(**given, strategy="fedbuff", set={"buffer": 3 if more else 6})
    assert model_bytes(buffered.folder) == model_bytes(plain.folder)
    assert buffered.rounds["simulated_seconds"].tolist() == pytest.approx(plain.rounds["simulated_seconds"].tolist())
    tiered = run(**given, strategy="hierfavg", set={"edges": 3, "edge_rounds": 1})
    np.testing.assert_allclose(flat(tiered.model.weights), flat(plain.model.weights), atol=1e-6)


def test_hierfavg(run):
    arguments = {"edges": 2, "edge_rounds": 3, "edge_link": 100}
    paper = Paper(results := run(**PLAIN | ONE_IS_SLOW | {"partition": "quantity"}, strategy="hierfavg", set=arguments))
    x, edges = paper.start, [[0, 1], [2, 3]]
    for _ in range(4):
        models = [x, x]
        for _ in range(3):
            models = [
                np.average([paper.descend(model, i) for i in own], axis=0, weights=paper.shares[own])
                for model, own in zip(models, edges, strict=True)
            ]
        x = np.average(models, axis=0, weights=[paper.shares[own].sum() for own in edges])
    assert_same(results.model.weights, x, paper)
    tiers = {
        "edge_bytes": 3 * 4 * 2 * MODEL_BYTES, "cloud_bytes": 2 * 2 * MODEL_BYTES, "bytes": 28 * MODEL_BYTES,
        "edge_seconds": 3 * seconds_of(results).max(), "cloud_seconds": 2 * MODEL_BYTES / 100,
    }  # fmt: skip
    assert results.rounds[list(tiers)].iloc[-1].to_dict() == pytest.approx(tiers)
    assert results.summary["simulated_seconds"] == pytest.approx(4 * (tiers["edge_seconds"] + tiers["cloud_seconds"]))
    assert results.summary["attendance"]["took part"] == [12] * 4
    assert results.clients.groupby("edge")["client"].unique().map(list).tolist() == edges


class Workers:
    """Stands for Ray's pool: it is no `LocalPool`, though it works like one."""

    def __init__(self):
        self.pool, self.called = LocalPool(), set()

    def __getattr__(self, name):
        return getattr(self.pool, name)

    def call(self, worker, function, *arguments):
        self.called.add(function)
        return self.pool.call(worker, function, *arguments)


@pytest.mark.parametrize("rows", [{}, FLEET | {"data": small_fleet(), "features": None}], ids=["dealt", "named"])
@pytest.mark.parametrize(
    ("given", "on_workers"),
    [
        ({"strategy": "fedbuff", "set": "buffer=2"}, False),
        ({"strategy": "hierfavg"}, False),
        ({"strategy": "fedbuff", "hidden": (512, 512), "local_epochs": 1, "rounds": 1}, True),
        ({"strategy": FedBuff}, True),
    ],
    ids=["fedbuff", "hierfavg", "large", "a user's"],
)
def test_steps_too_small_for_workers_stay_here_and_change_no_bit(run, monkeypatch, rows, given, on_workers):
    here, workers = run(**rows | given), Workers()
    monkeypatch.setattr("flwr_iot.simulation.open_pool", lambda *settings: nullcontext(workers))
    assert model_bytes(run(**rows | given).folder) == model_bytes(here.folder)
    assert (Cohort.fit_stateless in workers.called) == on_workers


def test_ifca(run):
    paper = Paper(results := run(**PLAIN, strategy="ifca", set="k=3"))
    rng = generator(0, "init")
    models = [paper.start, *(flat(paper.family.initial_weights(rng)) for _ in range(2))]

    def clusters():
        return np.array([np.argmin([paper.losses(model, i).mean() for model in models]) for i in range(4)])

    for _ in range(4):
        chosen = clusters()
        for cluster in set(chosen):
            own = np.flatnonzero(chosen == cluster)
            trained = [paper.descend(models[cluster], i) for i in own]
            models[cluster] = np.average(trained, axis=0, weights=paper.shares[own])
    assert len(set(clusters())) > 1
    for client, cluster in enumerate(clusters()):
        np.testing.assert_allclose(flat(results.model.personal[str(client)].weights), models[cluster], atol=1e-5)
    largest = np.bincount(chosen, paper.shares).argmax()
    np.testing.assert_allclose(flat(results.model.weights), models[largest], atol=1e-5)
    assert results.summary["bytes_down"] == 3 * results.summary["bytes_up"] == 3 * 16 * MODEL_BYTES


def test_oort(run):
    given = PLAIN | ONE_IS_SLOW | {"clients": 12, "fraction": 0.25, "rounds": 14}
    paper = Paper(results := run(**given, strategy="oort", set="window=2"))
    x, seconds, utility, last, gains, pace = paper.start, seconds_of(results, 12), np.zeros(12), np.zeros(12), [], 0.5
    for number, asked in enumerate(paper.asked, 1):
        known, new = np.flatnonzero(last), np.flatnonzero(last == 0)
        explored = min(len(new), round(3 * 0.9 * 0.98 ** (number - 1)))
        assert (len(asked), np.isin(asked, new).sum()) == (3, explored)
        if explored < 3:
            worth = np.minimum(utility, np.quantile(utility[known], 0.95))[known]
            worth += np.sqrt(0.1 * np.log(number) / last[known])
            worth *= np.minimum(1, np.quantile(seconds[known], pace) / seconds[known]) ** 2
            assert set(asked) - set(new) <= set(known[worth >= 0.95 * np.sort(worth)[explored - 3]])
        for i in asked:
            utility[i], last[i] = len(paper.data[i][1]) * np.sqrt(np.mean(paper.losses(x, i) ** 2)), number
        gains.append(utility[asked].sum())
        if number % 2 == 0 and number >= 4 and sum(gains[-4:-2]) > sum(gains[-2:]):
            pace += 0.05
        x = np.average([paper.descend(x, i) for i in asked], axis=0, weights=paper.shares[asked])
    assert_same(results.model.weights, x, paper)
    assert results.rounds["pace"].iloc[-1] == pytest.approx(pace)
    assert pace > 0.5


def two_kinds_of_device():
    rng = np.random.default_rng(0)
    load, device = rng.normal(size=1600), np.repeat(list("abcd"), 400)
    label = np.where(device < "c", load, -load) + rng.normal(0, 0.1, 1600)
    return pd.DataFrame({"load": load, "device": device, "label": label})


@pytest.mark.parametrize(
    "method", [{"strategy": "ifca", "set": "k=4"}, {"personal": "ditto"}, {"personal": "head"}], ids=str
)
def test_the_curve_scores_the_models_that_clients_would_use(run, method):
    given = {"strategy": "fedavg", "data": two_kinds_of_device(), "rounds": 8, "lr": 0.01, "split": "random"}
    results = run(FLEET, **given | method)
    tuned_once_more = 0.1 * (method == {"personal": "head"})
    assert results.rounds["mae"].iloc[-1] == pytest.approx(results.holdout["mae"], abs=0.03 + tuned_once_more)
    assert results.holdout["mae"] < 0.2  # no single model can do better than 0.8


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"strategy": "fedbuff", "epsilon": 8}, "a buffer favours fast ones"),
        ({"strategy": "oort", "epsilon": 8}, "this method chooses them"),
        ({"strategy": "hierfavg", "dp_noise": 1}, "edges would see"),
        ({"strategy": "hierfavg", "bound": True}, "only the edges' means"),
        ({"strategy": "ifca", "dp_noise": 1}, "cannot be made private"),
        ({"strategy": "ifca", "personal": "ditto"}, "Ditto works on the one global model"),
        ({"strategy": "flwr_iot.algorithms:IFCA", "smoothing": 0.5}, "Smoothed works on the one global model"),
        ({"strategy": "flwr_iot.algorithms:HierFAVG", "bound": True}, "cannot go with bounding"),
        ({"strategy": "fedproto", "personal": "head"}, "FedPer works on the one global model"),
        ({"strategy": "fedproto", "dp_noise": 1}, "cannot be made private"),
        ({"strategy": "fedlc", "target": "watts"}, "learns classes"),
        ({"strategy": "fedbuff", "set": "buffer=5"}, "could never fill"),
        ({"strategy": "fedbuff", "set": "buffer=2", "min_updates": 3}, "more than the buffer"),
        ({"strategy": "fedbuff", "set": "buffer=1.5"}, "whole updates"),
        ({"strategy": "fedprox", "set": "proximal_mu=-1"}, "0 or more"),
        ({"personal": "ditto", "set": "pull=-1"}, "0 or more"),
        ({"strategy": "hierfavg", "set": "edges=5"}, "more than the 4 clients"),
    ],
    ids=str,
)
def test_what_cannot_go_together_is_refused_with_the_reason(run, given, reason):
    with pytest.raises(SettingsError, match=reason):
        run(**given)
