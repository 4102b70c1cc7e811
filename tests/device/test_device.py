"""Every turn goes through `fit`, and a device's state counts only once the server has used its update."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from helpers import FLEET, small_fleet

from flwr_iot.clients import RebalancingClient
from flwr_iot.engines import run_app
from flwr_iot.strategies import Algorithm, AlgorithmStrategy, Update, answer


class Counting(Algorithm):
    """Each client counts its turns, and ends with that count as its last bias."""

    def client_step(self, payload, state, client):
        return super().client_step(payload, state, client)[0], {"turns": state.get("turns", 0) + np.ones(1)}

    def client_model(self, weights, state, client):
        return weights | {list(weights)[-1]: state.get("turns", np.zeros(1))}


@pytest.mark.parametrize(
    "changes", [{}, {"mods": "plugs:counting"}, {"strategy": "scaffold"}, {"trainer": "cohort"}], ids=str
)
def test_every_turn_goes_through_the_numpy_clients_fit(run, monkeypatch, changes):
    turns, fit = set(), RebalancingClient.fit

    def noted(client, parameters, config):
        turns.add((config["server-round"], client.client_id))
        return fit(client, parameters, config)

    monkeypatch.setattr(RebalancingClient, "fit", noted)
    run(**changes, local_epochs=1)
    assert turns == {(number, client) for number in (1, 2, 3) for client in range(4)}


@pytest.mark.parametrize("by_message", [{}, {"mods": "plugs:counting"}], ids=["cohort", "messages"])
@pytest.mark.parametrize(
    "faults",
    [
        {"dropout": 0.4, "min_updates": 3},
        {"slow_devices": 0.25, "step_seconds": 1, "round_timeout": 20},
        {"keep_best": True, "server_lr": 1.0},
    ],
    ids=["discarded rounds", "late updates", "an earlier best round"],
)
def test_a_clients_state_is_that_of_the_updates_in_the_final_model(run, faults, by_message):
    results = run(strategy=Counting, target="watts", rounds=12, **faults, **by_message)
    counted = results.rounds["round"][
        (results.rounds["updated"] == 1) & (results.rounds["round"] <= results.summary["final_round"])
    ]
    used = results.clients[(results.clients["status"] == "took part") & results.clients["round"].isin(counted)]
    expected = np.bincount(used["client"], minlength=4)
    assert expected.sum() < (results.clients["status"] != "dropped out").sum()
    assert [list(own.weights.values())[-1][0] for own in results.model.personal.values()] == expected.tolist()


def test_in_a_flower_app_a_rejected_update_leaves_the_clients_state_as_it_was():
    seen = []

    class Stumbling(Algorithm):
        def client_step(self, payload, state, node):
            turns = int(state.get("turns", 0))
            seen.append((node, turns))
            stumbles = node == 1 and len(seen) <= 4
            return Update({"w": np.full(1, np.nan if stumbles else 1.0)}), {"turns": np.asarray(turns + 1)}

    client, server = ClientApp(), ServerApp()
    client.train()(lambda message, context: answer(Stumbling(), context.node_id, message, context))
    strategy = AlgorithmStrategy(Stumbling(), fraction_evaluate=0.0)
    server.main()(lambda grid, _: strategy.start(grid, ArrayRecord({"w": Array(np.zeros(1))}), 4))
    run_app(server, client, 2, engine="local")
    assert [[turns for who, turns in seen if who == node] for node in (0, 1)] == [[0, 1, 2, 3], [0, 0, 0, 1]]


def test_flipped_labels_spare_the_baselines(run):
    honest, flipped = (
        run(FLEET, data=small_fleet(5, 800), compare=True, flip_labels=share).summary for share in (0, 0.4)
    )
    assert flipped["comparison"].pop("federated") != honest["comparison"].pop("federated")
    assert flipped["comparison"] == honest["comparison"]
