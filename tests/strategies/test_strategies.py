"""One contract for every rule through both of Flower's APIs, and comparisons with Flower's own strategies."""

import contextlib
import logging
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from closing import closed
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as flower_classic
from flwr.serverapp import strategy as flower

from flwr_iot import strategies
from flwr_iot.strategies import Adam, Algorithm, Best, Bounded, Momentum, Smoothed, Stepped, Update, Yogi, classic
from flwr_iot.strategies.changes import VectorLayout
from flwr_iot.strategies.intake import Intake
from flwr_iot.strategies.rounds import Round
from flwr_iot.strategies.rules import RoundReport

pytestmark = pytest.mark.usefixtures("messages")


class MessageApi:
    ours, flowers = strategies, flower

    @staticmethod
    def round(strategy, current, replies, number=1):
        """`replies` holds (client, arrays or an exception, count). Return the new arrays or None, and the metrics."""
        if current is not None:
            grid = SimpleNamespace(get_node_ids=lambda: [client for client, _, _ in replies])
            strategy.min_train_nodes = strategy.min_available_nodes = 0
            strategy.configure_train(number, ArrayRecord(current), ConfigRecord(), grid)
        messages = []
        for client, arrays, count in replies:
            failed = isinstance(arrays, Exception)
            body = (
                Error(0, str(arrays))
                if failed
                else RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": count})})
            )
            messages.append(Message(body, reply_to=Message(RecordDict(), client, "train")))
        record, metrics = strategy.aggregate_train(number, messages)
        return None if record is None else record.to_numpy_ndarrays(), metrics


class ClassicApi:
    ours, flowers = classic, flower_classic

    @staticmethod
    def round(strategy, current, replies, number=1):
        if current is not None:
            strategy.configure_fit(
                number, ndarrays_to_parameters(current), SimpleNamespace(num_available=lambda: 0, sample=lambda **_: [])
            )
        results, failures = [], []
        for client, arrays, count in replies:
            failed = isinstance(arrays, Exception)
            status = Status(Code.FIT_NOT_IMPLEMENTED, str(arrays)) if failed else Status(Code.OK, "")
            result = FitRes(status, ndarrays_to_parameters([] if failed else arrays), count, {})
            (failures if failed else results).append((SimpleNamespace(cid=str(client)), result))
        parameters, metrics = strategy.aggregate_fit(number, results, failures)
        return None if parameters is None else parameters_to_ndarrays(parameters), metrics


def first_sum(arrays):
    return float(arrays[0].sum())


class Largest:
    def __init__(self):
        self.state = {}

    def combine(self, updates):
        return RoundReport(max(updates, key=lambda update: update.rows).weights)


RULES = {
    "fedavg": lambda ours, **more: ours.FedAvg(**more),
    "momentum": lambda ours, **more: ours.FedAvg(server_optimizer=Momentum(), **more),
    "adam": lambda ours, **more: ours.FedAvg(server_optimizer=Adam(), **more),
    "yogi": lambda ours, **more: ours.FedAvg(server_optimizer=Yogi(), **more),
    "best-local": lambda ours, **more: ours.BestLocal(score_fn=first_sum, **more),
    "top-3": lambda ours, **more: ours.BestLocal(score_fn=first_sum, top_k=3, **more),
    "smoothed": lambda ours, **more: ours.AlgorithmStrategy(Smoothed(Stepped(Algorithm(), Adam()), 0.5), **more),
    "best-local with momentum": lambda ours, **more: ours.BestLocal(first_sum, server_optimizer=Momentum(), **more),
    "bounded": lambda ours, **more: ours.AlgorithmStrategy(Bounded(Algorithm()), **more),
    "a user's rule": lambda ours, **more: ours.RuleStrategy(Largest(), **more),
}


@pytest.fixture(params=[MessageApi, ClassicApi], ids=["message", "classic"])
def api(request):
    return request.param


@pytest.fixture(params=RULES)
def make(request, api):
    return lambda **more: RULES[request.param](api.ours, **more)


def model(seed, floats_only=False):
    rng = np.random.default_rng(seed)
    floats = [rng.normal(size=(3, 4)).astype(np.float32), rng.normal(size=4)]
    return (
        floats
        if floats_only
        else [*floats, rng.normal(size=2).astype(np.float16), np.array(7), np.array([True, False])]
    )


def good(number=1, **more):
    return [(client, model((number, client), **more), 10 + client) for client in (2, 9, 10, 31, 100)]


def assert_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def spoiled(index, array):
    arrays = [np.full((3, 4), 50, np.float32), *model(0)[1:]]  # best-local would choose it
    arrays[index] = array
    return arrays


BAD = {
    "NaN": (spoiled(1, np.array([0, np.nan, 0, 0])), 5, "NaN or infinity"),
    "infinity": (spoiled(1, np.array([0, np.inf, 0, 0])), 5, "NaN or infinity"),
    "overflow": (spoiled(2, np.array([1e9, 0])), 5, "NaN or infinity"),
    "shape": (spoiled(1, np.zeros(1)), 5, "shape"),
    "key": (model(0)[:-1], 5, "arrays differ"),
    "text": (spoiled(1, np.array(list("abcd"))), 5, "holds <U1"),
    "fraction": (spoiled(3, np.array(0.5)), 5, "holds float64"),
    "zero count": (spoiled(3, np.array(7)), 0, "count"),
    "negative count": (spoiled(3, np.array(7)), -5, "count"),
    "error": (RuntimeError("flat battery"), 5, "flat battery"),
}


class TestContract:
    @pytest.mark.parametrize("fault", BAD)
    @pytest.mark.parametrize("current", [model(0), None], ids=["configured", "unconfigured"])
    def test_a_bad_reply_is_left_out_counted_and_logged(self, api, make, fault, current, caplog):
        arrays, count, cause = BAD[fault]
        with caplog.at_level(logging.WARNING):
            got, metrics = api.round(make(), current, [(1, arrays, count), *good()])
        assert_same(got, api.round(make(), current, good())[0])
        assert (metrics["accepted"], metrics["rejected"]) == (5, 1)
        assert "client 1:" in caplog.text
        assert cause in caplog.text

    def test_arrival_order_changes_no_bit(self, api, make):
        assert_same(api.round(make(), model(0), good()[::-1])[0], api.round(make(), model(0), good())[0])

    def test_types_and_integer_buffers_survive(self, api, make):
        got, _ = api.round(make(), model(0), good())
        assert [(array.dtype, array.shape) for array in got] == [(array.dtype, array.shape) for array in model(0)]
        assert_same(got[3:], model(0)[3:])
        assert not np.array_equal(got[0], model(0)[0])

    def test_too_few_updates_leave_model_and_state_alone(self, api, make, caplog):
        strategy = make(min_updates=5)
        assert api.round(strategy, model(0), [*good()[:4], (1, *BAD["NaN"][:2])])[0] is None
        assert "leaves the model as it was" in caplog.text
        assert_same(api.round(strategy, model(0), good())[0], api.round(make(), model(0), good())[0])

    def test_no_replies(self, api, make):
        assert api.round(make(), model(0), [])[0] is None

    def test_state_carries_over(self, api, make):
        first, second = make(), make()
        arrays, _ = api.round(first, model(0), good())
        second.load_state_dict(first.state_dict())
        assert_same(api.round(second, arrays, good(2), 2)[0], api.round(first, arrays, good(2), 2)[0])

    def test_batch_norm_loads_back(self, api, make):
        import torch

        def trained(steps):
            module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
            for _ in range(steps):
                module(torch.randn(8, 2))
            return module, [tensor.numpy() for tensor in module.state_dict().values()]

        module, start = trained(0)
        got, _ = api.round(make(), start, [(client, trained(4)[1], 8) for client in range(3)])
        module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, got), strict=True)))
        assert (got[-1].dtype, module[1].num_batches_tracked) == (np.int64, 4)


@pytest.mark.parametrize("fault", ["NaN", "shape", "negative count"])
def test_flowers_fedavg_is_spoiled_where_ours_is_not(api, fault):
    arrays, count, _ = BAD[fault]
    replies = [*good(floats_only=True), (200, arrays[:2], count)]
    clean = np.average(
        [arrays[1] for _, arrays, _ in replies[:-1]], axis=0, weights=[count for *_, count in replies[:-1]]
    )
    assert not np.allclose(api.round(api.flowers.FedAvg(), None, replies)[0][1], clean)
    np.testing.assert_allclose(api.round(api.ours.FedAvg(), None, replies)[0][1], clean)


def test_flowers_fedavg_loses_integers_and_fails_on_zero_counts(api):
    counters = [(client, [np.array([5])], 1) for client in range(3)]
    with contextlib.suppress(TypeError):
        (theirs,), _ = api.round(api.flowers.FedAvg(), None, counters)
        assert theirs.dtype != np.int64 or theirs[0] != 5
    assert_same(api.round(api.ours.FedAvg(), None, counters)[0], [np.array([5])])
    nobody = [(client, model(client, floats_only=True), 0) for client in range(3)]
    with pytest.raises(ZeroDivisionError):
        api.round(api.flowers.FedAvg(), None, nobody)
    assert api.round(api.ours.FedAvg(), None, nobody)[0] is None


@pytest.mark.parametrize(
    ("optimizer", "name", "arguments"),
    [
        (None, "FedAvg", {}),
        (Momentum(0.7, 0), "FedAvgM", {"server_learning_rate": 0.7}),
        (Momentum(1.5, 0.8), "FedAvgM", {"server_learning_rate": 1.5, "server_momentum": 0.8}),
        (Adam(), "FedAdam", {"tau": 1e-3}),
        (Yogi(), "FedYogi", {}),
    ],
)
def test_equals_flowers_on_good_replies(api, optimizer, name, arguments):
    mine = theirs = model(0, floats_only=True)
    start = {"initial_parameters": ndarrays_to_parameters(mine)} if api is ClassicApi else {}
    ours, flowers = api.ours.FedAvg(server_optimizer=optimizer), getattr(api.flowers, name)(**arguments, **start)
    for number in range(1, 6):
        mine, _ = api.round(ours, mine, good(number, floats_only=True), number)
        theirs, _ = api.round(flowers, theirs, good(number, floats_only=True), number)
        for one, other in zip(mine, theirs, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)


def scored(*scores):
    return [
        (client, [np.array(score, float)], 1 + place)
        for place, (client, score) in enumerate(zip((10, 9, 30), scores, strict=True))
    ]


@pytest.mark.parametrize(
    ("scores", "winner"), [(([1, 0], [3, 0], [2, 9]), 9), (([3, 1], [3, 0], [3, 2]), 30), (([3, 1], [3, 1], [3, 1]), 9)]
)
def test_the_highest_score_wins_then_the_tie_break_then_the_lowest_id(api, scores, winner):
    strategy = api.ours.BestLocal(score_fn=lambda arrays: tuple(arrays[0]))
    (got,), metrics = api.round(strategy, None, scored(*scores))
    assert int(metrics["winner"]) == winner
    assert got.tolist() == scores[(10, 9, 30).index(winner)]
    reported = metrics["scores"] if api is MessageApi else [metrics[f"score/{client}"] for client in (9, 10, 30)]
    assert reported == [scores[1][0], scores[0][0], scores[2][0]]


def test_top_k_is_a_mean_by_rows(api):
    (got,), _ = api.round(api.ours.BestLocal(score_fn=first_sum, top_k=2), None, scored([4], [1], [8]))
    assert got.tolist() == [(4 * 1 + 8 * 3) / 4]


def test_a_score_that_raises_or_is_nan_leaves_that_model_out(api):
    def score(arrays):
        value, arrays[0][0] = arrays[0][0], -1  # and what it does to its argument reaches no model
        return {9: lambda: 1 / 0, 8: lambda: np.nan}.get(value, lambda: value)()

    strategy = api.ours.BestLocal(score_fn=score)
    (got,), metrics = api.round(strategy, None, scored([9], [8], [1]))
    assert (got.tolist(), metrics["rejected"]) == ([1], 2)
    assert api.round(strategy, None, scored([9], [8], [9]))[0] is None


def step(algorithm, current, state, updates):
    layout, intake = VectorLayout(algorithm.blank(current)), Intake(algorithm.zero(state))
    for client, update in enumerate(updates):
        intake.add(intake.screen(algorithm, layout, client, update), algorithm.score_fn)
    return closed(algorithm, intake, Round(1, current, state, 1, np.random.default_rng(0)))[0]


def test_a_server_step_leaves_running_variances_to_the_mean():
    current = {"weight": np.ones(1), "running_var": np.ones(1)}
    weights = step(
        Stepped(Algorithm(), Momentum(lr=3)), current, {}, [Update(dict.fromkeys(current, np.array([0.1])))]
    ).weights
    np.testing.assert_allclose([weights["weight"], weights["running_var"]], [[-1.7], [0.1]])


def test_smoothing_serves_a_running_mean():
    state, served = {}, []
    for value in (4.0, 8.0, 0.0):
        taken = step(Smoothed(Algorithm(), 0.75), {"w": np.zeros(())}, state, [Update({"w": np.array(value)})])
        served.append((float(taken.weights["w"]), float(taken.served["w"])))
        state = taken.state
    assert served == [(4, 4), (8, 5), (0, 3.75)]


@pytest.mark.parametrize(
    "algorithm", [Stepped(Bounded(Algorithm()), Adam()), Best(first_sum, 2)], ids=["average", "best"]
)
def test_memory_is_flat_in_the_number_of_clients(algorithm):
    size = 100_000
    tracemalloc.start()
    step(algorithm, {"w": np.zeros(size)}, {}, (Update({"w": np.full(size, client, float)}) for client in range(200)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * size


def test_bad_evaluations_are_left_out():
    cases = [(1, 10, 1.0), (2, 30, 3.0), (3, 0, 9.0), (4, 10, float("nan"))]
    replies = [
        Message(
            RecordDict({"metrics": MetricRecord({"num-examples": count, "loss": loss})}),
            reply_to=Message(RecordDict(), client, "evaluate"),
        )
        for client, count, loss in cases
    ]
    assert strategies.FedAvg().aggregate_evaluate(1, replies)["loss"] == 2.5
    results = [
        (SimpleNamespace(cid=str(client)), EvaluateRes(Status(Code.OK, ""), loss, count, {}))
        for client, count, loss in cases
    ]
    assert classic.FedAvg().aggregate_evaluate(1, results, [])[0] == 2.5


def test_the_round_timeout_reaches_the_grid_and_silent_clients_are_counted():
    timeouts = []

    def only_first_answers(messages, timeout):
        timeouts.append(timeout)
        content = RecordDict({"arrays": ArrayRecord([np.ones(1)]), "metrics": MetricRecord({"num-examples": 1})})
        return [Message(content, reply_to=message) for message in messages if message.metadata.dst_node_id == 1]

    grid = SimpleNamespace(get_node_ids=lambda: [1, 2, 3], send_and_receive=only_first_answers)
    result = strategies.FedAvg(round_timeout=7, min_updates=2, fraction_evaluate=0).start(
        grid, ArrayRecord({"0": Array(np.zeros(1))}), 1
    )
    assert (timeouts[0], result.train_metrics_clientapp[1]["rejected"], result.arrays["0"].numpy().tolist()) == (
        7,
        2,
        [0],
    )


def test_importing_loads_nothing_heavy_and_changes_nothing():
    script = """
import logging, os, signal, sys, threading, warnings
import flwr
state = lambda: (dict(os.environ), list(warnings.filters), threading.active_count(), signal.getsignal(signal.SIGTERM),
                 list(logging.root.handlers), logging.getLogger("flwr").level, list(sys.path))
before = state()
import flwr_iot.strategies, flwr_iot.strategies.classic, flwr_iot.algorithms
assert state() == before
assert not {"torch", "ray", "numba", "pandas", "sklearn", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
