"""The server's half of the contract, as a researcher's own method uses it."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord
from helpers import flat, model_bytes
from transcribing import PLAIN, Paper, assert_same

from flwr_iot import RunFailedError, SettingsError
from flwr_iot.algorithms import IFCA, Algorithm, FedBuff, HierFAVG, Oort, Payload, Step, Update
from flwr_iot.simulation import Run
from flwr_iot.store import checkpoint
from flwr_iot.strategies import AlgorithmStrategy, classic
from flwr_iot.strategies.records import to_record, to_weights


class Shrinking(Algorithm):
    """Client i starts from the model divided by 1 + i, and only client i is sent i more numbers."""

    def client_payload(self, client, payload, state):
        weights = {key: array / (1 + client) for key, array in payload.weights.items()}
        return Payload(weights, extra={"padding": np.zeros(client, np.float32)})


class LeastHeard(Algorithm):
    def init(self, weights):
        return {"rows": np.zeros(weights.clients)}

    def choose_clients(self, choice):
        return sorted(choice.available, key=choice.state["rows"].__getitem__)[: choice.wanted]

    def client_step(self, payload, state, client):
        return Update(client.train(payload.weights).weights, client.rows, {"id": client.id}), state

    def server_step(self, round, total):
        rows = round.state["rows"].copy()
        for client, report in round.reports.items():
            assert report.metrics == {"id": client}
            rows[client] += report.rows
        return Step(total.weights, {"rows": rows}, {"longest": max(each.seconds for each in round.reports.values())})


class Apart(Algorithm):
    one_model = False


class Straying(Algorithm):
    def choose_clients(self, choice):
        return [0, 99]


@pytest.mark.parametrize("mods", [None, "plugs:overhearing"], ids=["cohorts", "messages"])
def test_each_client_gets_its_own_payload(run, mods):
    paper = Paper(results := run(**PLAIN | {"rounds": 2}, strategy=Shrinking, mods=mods))
    x = paper.start
    for _ in range(2):
        x = paper.shares @ [paper.descend(x / (1 + i), i) for i in range(4)]
    assert_same(results.model.weights, x, paper)
    assert (results.clients["bytes_down"] - results.clients["bytes_up"]).tolist() == [0, 4, 8, 12] * 2


def test_a_method_chooses_clients_from_what_it_has_learnt_of_them(run):
    results = run(strategy=LeastHeard, preset="recipe", partition="quantity", fraction=0.25, rounds=8)
    rows, heard = results.summary["client_rows"], np.zeros(4)
    for client in results.clients["client"]:
        assert client == heard.argmin()
        heard[client] += rows[client]
    assert results.rounds["longest"].equals(results.rounds["simulated_seconds"])
    with pytest.raises(RunFailedError, match="chose client 99"):
        run(strategy=Straying)


@pytest.mark.parametrize(
    ("method", "given", "reason"),
    [
        (Shrinking, {"compress": "int8"}, "compression"),
        (Shrinking, {"dp_noise": 1}, "a payload for each client"),
        (Apart, {"dp_noise": 1}, "the budget covers one global model"),
    ],
)
def test_wrappers_that_would_go_wrong_around_ones_own_method_are_refused(run, method, given, reason):
    with pytest.raises(SettingsError, match=reason):
        run(strategy=method, **given)


@pytest.mark.parametrize(
    "method",
    [
        {"strategy": "fedbuff", "set": "buffer=2", "personal": "ditto", "compress": "topk", "poison": 0.2},
        {"strategy": "fedbuff", "set": "buffer=2", "preset": "recipe", "fraction": 0.7, "score_clients": True},
        {"strategy": "hierfavg", "personal": "head"},
        {"strategy": "ifca", "preset": "recipe"},
        {"strategy": "oort", "fraction": 0.4},
    ],
    ids=range(5),
)
def test_a_resumed_run_and_one_by_messages_give_the_same_bytes(run, method, monkeypatch):
    given = {"clients": 8, "rounds": 6, "local_epochs": 1, "profiles": "assumed", "dropout": 0.1, **method}
    monkeypatch.setattr(checkpoint.CheckpointTimer, "due", True)
    whole, by_messages, half = run(**given), run(**given, mods="plugs:overhearing"), run(**given | {"rounds": 3})
    with Run.resumed(half.folder, {"rounds": 6}) as resumed:
        resumed = resumed.finish(report=False)
    for other in (by_messages, resumed):
        assert model_bytes(other.folder) == model_bytes(whole.folder)
        pd.testing.assert_frame_equal(other.rounds.drop(columns="seconds"), whole.rounds.drop(columns="seconds"))
        pd.testing.assert_frame_equal(other.clients, whole.clients)


@pytest.mark.parametrize("strategy", [AlgorithmStrategy, classic.AlgorithmStrategy])
def test_a_flower_app_refuses_what_it_cannot_run(strategy):
    for algorithm, reason in ((FedBuff, "asynchronous"), (HierFAVG, "edge servers"), (Straying, "Flower's own")):
        with pytest.raises(ValueError, match=reason):
            strategy(algorithm())
    with pytest.raises(ValueError, match=r"simulated clock|client half"):
        strategy(Oort())


def test_a_flower_app_sends_own_payloads_and_fresh_models(messages):
    weights, grid = {"w": np.arange(60, dtype=np.float32)}, SimpleNamespace(get_node_ids=lambda: [1, 3])

    def sent(algorithm):
        asked = AlgorithmStrategy(algorithm).configure_train(1, to_record(weights), ConfigRecord(), grid)
        return {each.metadata.dst_node_id: Payload.of(to_weights(each.content["arrays"])) for each in asked}

    assert {node: flat(payload.weights)[-1] for node, payload in sent(Shrinking()).items()} == {1: 29.5, 3: 14.75}
    others = sent(IFCA(3))[1].extra["w"]
    assert len({tuple(model) for model in (weights["w"], *others)}) == 3
