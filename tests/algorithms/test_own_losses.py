"""Methods with a loss of their own, each against its paper written out in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from flwr_iot import SettingsError, export, predict
from flwr_iot.algorithms import Round
from flwr_iot.algorithms.fedlc import FedLC
from flwr_iot.algorithms.fedproto import FedProto
from flwr_iot.algorithms.moon import Moon
from flwr_iot.clients import RebalancingClient, Training, mlp
from flwr_iot.clients.trainers import compiled
from flwr_iot.clients.trainers.choice import trainer_for
from flwr_iot.strategies.changes import VectorLayout

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 5)).astype(np.float32)
LABELS = np.append(RNG.integers(2, size=25), RNG.integers(3, size=35))  # the first client lacks a class
ROWS = [np.arange(25), np.arange(25, 60)]
RATE, EPOCHS, ROUNDS = 0.3, 3, 3  # one batch holds a client's rows, so their order does not matter


def network(outputs=3):
    torch.manual_seed(0)
    return mlp([5, 8, outputs])


def arrays(model):
    return {key: value.numpy().copy() for key, value in model.state_dict().items()}


def federated(algorithm, trainer, outputs=3):
    """Return the global model, the server's state and the clients' states."""
    training = Training("binary" if outputs == 1 else "multiclass", "sgd", RATE, EPOCHS, 64)
    trainer, y = trainer_for(None, [5, 8, outputs], trainer, "cpu", 10**6), LABELS if outputs > 1 else LABELS % 2
    clients = [RebalancingClient(trainer, X, y, sampler=None, training=training, rows=rows) for rows in ROWS]
    weights, states = arrays(network(outputs)), [{}, {}]
    state = algorithm.init(weights)
    for number in range(1, ROUNDS + 1):
        layout, total = VectorLayout(algorithm.blank(weights)), algorithm.zero(state)
        for place, client in enumerate(clients):
            local = client.for_round(number)
            update, states[place] = algorithm.client_step(algorithm.broadcast(weights, state), states[place], local)
            total.add(algorithm.receive(place, update, layout))
            assert local.steps == EPOCHS
        step = algorithm.server_step(Round(number, weights, state, 2, RNG), total.finish(layout, RNG))
        weights, state = step.weights, step.state
    return weights, state, states


def trained(model, loss, client):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        loss(model, torch.tensor(X[ROWS[client]]), torch.tensor(LABELS[ROWS[client]]), client).backward()
        optimizer.step()
    return model


def averaged(first, second):
    model, others = copy.deepcopy(first), second.state_dict()
    model.load_state_dict({key: (25 * value + 35 * others[key]) / 60 for key, value in first.state_dict().items()})
    return model


def assert_same(weights, model):
    for key, expected in arrays(model).items():
        np.testing.assert_allclose(weights[key], expected, atol=2e-5)


@pytest.fixture(params=["auto", "torch"])
def trainer(request, caplog, monkeypatch):
    monkeypatch.setattr(compiled, "native", lambda traced: lambda arguments: traced.graph(*arguments))  # for speed
    yield request.param
    assert not caplog.get_records("call")  # it would warn of a step that cannot be traced


def test_moon(trainer):
    def loss(model, x, y, client):
        towards, away = (
            torch.exp(functional.cosine_similarity(model[:-1](x), other[:-1](x).detach()) / 0.4)
            for other in (shared, previous[client])
        )
        return functional.cross_entropy(model(x), y) - 2 * torch.log(towards / (towards + away)).mean()

    shared, previous = network(), [network(), network()]
    for _ in range(ROUNDS):
        previous = [trained(shared, loss, client) for client in range(2)]
        shared = averaged(*previous)
    assert_same(federated(Moon(mu=2, temperature=0.4), trainer)[0], shared)


@pytest.mark.parametrize("outputs", [3, 1])
def test_fedlc(trainer, outputs):
    def loss(model, x, y, _client):
        logits, y = (model(x), y) if outputs > 1 else (functional.pad(model(x), (1, 0)), y % 2)
        odds = torch.exp(logits - 1.5 * torch.bincount(y, minlength=logits.shape[1]) ** -0.25)
        return -torch.log(odds[range(len(y)), y] / odds.sum(1)).mean()

    shared = network(outputs)
    for _ in range(ROUNDS):
        shared = averaged(*(trained(shared, loss, client) for client in range(2)))
    assert_same(federated(FedLC(tau=1.5), trainer, outputs)[0], shared)


def test_fedproto(trainer):
    def loss(model, x, y, _client):
        distance = 0 if prototypes is None else functional.mse_loss(model[:-1](x), prototypes[y])
        return functional.cross_entropy(model(x), y) + 2 * distance

    models, prototypes = [network(), network()], None
    for _ in range(ROUNDS):
        models = [trained(model, loss, client) for client, model in enumerate(models)]
        embeddings = torch.cat([model[:-1](torch.tensor(X[rows])) for model, rows in zip(models, ROWS, strict=True)])
        prototypes = torch.stack([embeddings[label == LABELS].mean(0) for label in range(3)]).detach()
    _, state, states = federated(FedProto(pull=2), trainer)
    np.testing.assert_allclose(state["prototypes"], prototypes, atol=2e-5)
    for own, model in zip(states, models, strict=True):
        assert_same(own, model)


@pytest.mark.parametrize("method", ["moon", "fedlc", "fedproto"])
def test_a_whole_run_learns_and_counts_its_steps(run, method):
    results = run(strategy=method, local_epochs=3, lr=0.01, rounds=2)
    assert results.holdout["roc_auc"] > 0.8
    assert results.rounds["steps"].min() > 0
    first, second = results.rounds["bytes_down"]
    assert (second < first / 5) == (method == "fedproto")  # which sends a model only once


@pytest.mark.parametrize("method", [FedLC, FedProto])
def test_a_method_for_classes_refuses_a_quantity(method):
    client = RebalancingClient(network(1), X, X[:, 0], training=Training("mse")).for_round(1)
    weights = arrays(network(1))
    with pytest.raises(ValueError, match="needs classes"):
        method().client_step(method().broadcast(weights, method().init(weights)), {}, client)


def test_fedprotos_untrained_global_model_serves_nobody(run, table, tmp_path):
    results = run(strategy="fedproto", local_epochs=3, lr=0.01, rounds=2)
    assert predict(results, table, client="0").scores["roc_auc"] > 0.8
    with pytest.raises(SettingsError, match="only its own clients"):
        predict(results, table)
    with pytest.raises(SettingsError, match="only its own clients"):
        export(results, out=tmp_path / "model.onnx")
