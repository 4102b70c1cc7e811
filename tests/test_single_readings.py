"""Ways to work a single reading out of what a device sends. Each succeeds on plain sums, and fails on those sent."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import plain_sums, prepared

from flwr_iot import Config
from flwr_iot.algorithms.detectors import Covariance, Shape
from flwr_iot.datasets.lags import LAST, Lags
from flwr_iot.deployment.device import counts
from flwr_iot.device import probe
from flwr_iot.device.cohort import Cohort
from flwr_iot.device.encoding import encode
from flwr_iot.device.forecasting import Cycles, Mixing
from flwr_iot.device.questions import Describe, MeansInTime, Survey
from flwr_iot.device.replies import reply_to
from flwr_iot.device.scoring import Models
from flwr_iot.models.predictor import Predictor
from flwr_iot.tasks.histogram import bins_of

LEVEL = 87.654321


def fleet(rows=300):
    """Synthetic. Each column is a bell curve, so a mere guess at a reading is off by about 1."""
    noise = np.random.default_rng(0).normal(size=(3 * rows, 3))
    table = pd.DataFrame(noise, columns=["a", "b", "y"]).assign(device=np.repeat(list("pqr"), rows))
    return table.assign(time=np.tile(pd.date_range("2026-01-01", periods=rows, freq="min"), 3))


def set_up(table, **settings):
    reading = {"data": table, "target": "y", "client_column": "device", "split": "time"}
    return prepared(Config(**reading, engine="local", **{"window": 0, "personal": "none"} | settings))


class Server:
    """It asks its first device the same under one plan and one model, which is the best case for subtracting."""

    def __init__(self, table, **settings):
        self.setup = setup = set_up(table, **settings)
        self.log = setup.logs.shelves[0].result().log(0)
        self.rule, self.blueprint = setup.plan.rule, setup.plan.blueprint
        family = setup.federation.family
        self.models = Models(Predictor(family, family.initial_weights(np.random.default_rng(0))))
        self.sample = {"rule": self.rule, "every": 1, "most": 1000}
        self.probing = self.sample | {"blueprints": [self.blueprint], "every_judged": 1}

    def cohort(self, log):
        return Cohort(self.setup.federation, encode(log, self.setup.plan))

    def described(self, log):
        return reply_to(log, Describe(rule=self.rule, numeric={}, groups=2))

    def mean(self, log):
        said = self.described(log).features["a"]
        return said.mean * said.count

    def targets_mean(self, log):
        said = self.described(log).y
        return said.mean * said.count

    def latest_targets(self, log):
        said = reply_to(log, Survey(rule=self.rule)).latest
        return said.mean * said.count

    def timeline(self, log):
        """The server moves the end of the first bin along with the training rows."""
        rows = len(log.split(self.rule).train)
        return rows * reply_to(log, MeansInTime(rule=self.rule, edges=(log.data.moments[rows],))).means[0, 0, 0]

    def probes_products(self, log):
        (products,), a = reply_to(log, probe.Moments(**self.probing)).arrays, self.blueprint.encoder.features[0]
        return (products[0, 1] * a.scale + products[0, 0] * a.mean) / probe.ONE

    def probes_losses(self, log):
        """A solution that always predicts far too little makes the loss a sum of targets."""
        weights = np.zeros((2, len(reply_to(log, probe.Moments(**self.probing)).arrays[0]), 1))
        weights[:, 0] = -10
        ((rows, loss, _),) = reply_to(log, probe.Losses(**self.probing, weights=[weights], own_level=False)).arrays
        return loss + rows * (self.blueprint.centre - 10 * self.blueprint.spread)

    def detectors_moments(self, log):
        inputs = log.data.features[["a", "b"]].to_numpy()[log.split(self.rule).train]
        return len(inputs) * moments_of(inputs)[0, 1]

    def cycles(self, log):
        return reply_to(log, Cycles(**self.sample, lags=Lags(horizon=1), cycles=[1])).arrays[1][0, 0]

    def mixing(self, log):
        return reply_to(log, Mixing(**self.sample, lags=Lags(horizon=1).with_rule(LAST))).arrays[2][LAST]

    def validation_sums(self, log):
        return self.cohort(log).evaluate(self.models).totals[0, 4]

    def test_sums(self, log):
        return counts(self.cohort(log), self.models, 0.0, 0.0).scores.totals[4]

    def test_tally(self, log):
        return counts(self.cohort(log), self.models, 0.0, 0.0).trivial_tally[3]


def moments_of(inputs, shape=None):
    client = SimpleNamespace(rows=len(inputs), inputs=lambda: inputs)
    return Covariance(shape or Shape(inputs.shape[1])).client_step(None, {}, client)[0].extra["moments"]


@pytest.fixture(scope="module")
def server():
    return Server(fleet(500))


@pytest.fixture(scope="module")
def server_with_no_test_rows():
    """Its validation rows are the latest, so they too grow one at a time."""
    return Server(fleet(500), holdout=0)


def growths(server, part):
    """Yield two logs, one row apart, in which a part differs by just one row, and that row."""
    logs = [server.log.take(slice(rows)) for rows in range(200, 500)]
    for before, after in pairwise(logs):
        old, new = (getattr(each.split(server.rule), part) for each in (before, after))
        if len(new) == len(old) + 1 and new[0] == old[0]:
            yield before, after, new[-1]


def a(log, row):
    return log.data.features["a"][row]


def y(log, row):
    return log.data.y[row]


def y_from_its_usual(log, row):
    return abs(y(log, row) - np.median(log.data.y[row - 7 : row]))


def y_from_the_last(log, row):
    return abs(y(log, row) - y(log, row - 1))


@pytest.mark.parametrize(
    ("total", "part", "reading"),
    [
        (Server.mean, "train", a),
        (Server.targets_mean, "train", y),
        (Server.latest_targets, "holdout", y),
        (Server.timeline, "train", y),
        (Server.probes_products, "train", a),
        (Server.probes_losses, "validation", y),
        (Server.detectors_moments, "train", a),
        (Server.cycles, "train", y_from_its_usual),
        (Server.mixing, "train", y_from_the_last),
        (Server.validation_sums, "validation", y),
        (Server.test_sums, "holdout", y),
        (Server.test_tally, "holdout", y),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_subtracting_two_answers_about_a_growing_table_is_no_better_than_a_guess(request, total, part, reading):
    server = request.getfixturevalue("server_with_no_test_rows" if part == "validation" else "server")
    pairs = list(growths(server, part))[:20]
    assert len(pairs) >= 10

    def misses():
        return np.abs([total(server, new) - total(server, old) - reading(new, row) for old, new, row in pairs])

    with plain_sums():
        assert misses().max() < 1e-3
    assert np.sqrt(np.mean(misses() ** 2)) > 1
    assert total(server, pairs[0][0]) == total(server, pairs[0][0])  # so asking again gives nothing to average


def test_the_counts_of_words_do_not_show_the_new_rows_word():
    table = fleet().assign(mode=np.random.default_rng(1).choice(["eco", "boost", "idle"], 900))
    server = Server(table)

    def share_recovered():
        found = []
        for old, new, row in list(growths(server, "train"))[:40]:
            before, after = (pd.Series(server.described(log).features["mode"].counts) for log in (old, new))
            found.append((after - before).idxmax() == table["mode"][row])
        return np.mean(found)

    with plain_sums():
        assert share_recovered() == 1
    assert share_recovered() < 0.6


def test_autocorrelations_go_by_the_order_of_readings_and_hold_none(server):
    stretched = replace(server.log, data=replace(server.log.data, features=np.exp(server.log.data.features)))
    ours, theirs = (reply_to(log, Survey(rule=server.rule, most=1000)).dependence for log in (server.log, stretched))
    assert ours.products["a"].tolist() == theirs.products["a"].tolist()


def test_a_histogram_tells_scores_apart_only_to_a_sixtieth():
    scores = np.linspace(1, 2, 10_000)
    widths = pd.Series(np.log(scores)).groupby(bins_of(scores)).agg(np.ptp)
    assert widths.median() == pytest.approx(0.016, abs=0.001)


def test_a_spike_in_a_flat_column_is_not_its_mean_times_its_count():
    table = fleet()
    table.loc[table["device"] == "p", "b"] = 0.0
    table.loc[17, "b"] = LEVEL
    said = set_up(table).described[0].features["b"]
    assert (said.mean, said.variance, set(said.quantiles)) == (0, 0, {0})


def test_a_spike_in_a_flat_target_is_in_no_sum():
    table = fleet()
    table.loc[table["device"] == "p", "y"] = 0.0
    server = Server(table)
    split, flat = server.log.split(server.rule), server.log
    y = flat.data.y.copy()
    y[[split.train[17], split.validation[3], split.holdout[3]]] = LEVEL
    spiked = replace(flat, data=replace(flat.data, y=y))
    assert server.cohort(spiked).scorer.sums(server.models).totals[0, 4] == LEVEL
    sums = Server.targets_mean, Server.latest_targets, Server.timeline, Server.cycles, Server.mixing
    for total in (*sums, Server.validation_sums, Server.test_sums, Server.test_tally):
        assert total(server, spiked) == 0, total
    assert counts(server.cohort(spiked), server.models, 0.0, 0.0).targets == [0, 0, 0]


def test_a_spike_does_not_show_in_its_running_means():
    table = fleet()
    table.loc[table["device"] == "p", "b"] = 0.0
    server = Server(table, window=12)
    setup, flat = server.setup, server.log
    spiked = replace(flat, data=replace(flat.data, features=flat.data.features.copy()))
    spiked.data.features.loc[17, "b"] = 3.0
    question = probe.Moments(**server.probing)
    assert not np.array_equal(*(question.answer(log).arrays for log in (flat, spiked)))
    assert np.array_equal(*(reply_to(log, question).arrays for log in (flat, spiked)))
    shape = setup.plan.blueprint.shape
    moments = moments_of(encode(spiked, setup.plan).x, shape)
    variances = np.diag(moments)[1:] - moments[0, 1:] ** 2
    assert variances[1::2] == pytest.approx(0, abs=1e-12)  # `b`, and then its means
    assert variances[::2].min() > 0.01


def test_the_mark_of_one_missing_cell_picks_no_row_out_of_the_sums_of_products():
    table = fleet()
    table.loc[[17, *range(300, 600, 4)], "b"] = np.nan
    server = Server(table)
    x = encode(server.log, server.setup.plan).x[server.log.split(server.rule).train]
    rows, mark = np.column_stack([np.ones(len(x)), x]), 3
    assert (rows.T @ rows)[mark, 1] == pytest.approx(x[17, 0])
    with plain_sums():  # which keep the marked row for certain
        (products,) = reply_to(server.log, probe.Moments(**server.probing)).arrays
    assert not products[mark].any()
    assert not moments_of(x)[mark].any()


def test_no_sum_rests_on_fewer_than_five_rows(server):
    tiny = server.log.take(slice(7))
    assert 0 < len(tiny.split(server.rule).train) < 5
    assert server.described(tiny).features["a"].count == 0
    assert not server.probes_products(tiny)
    assert not server.mixing(tiny)
    assert not moments_of(np.random.default_rng(0).normal(size=(4, 2))).any()
    # Only the first few training rows have so long a future within their part.
    lags = Lags(horizon=len(server.log.take(slice(60)).split(server.rule).train) - 3).with_rule(LAST)
    question = Mixing(**server.sample, lags=lags)
    _, products, _, (forecasts, errors) = reply_to(server.log.take(slice(60)), question).arrays
    few = (forecasts > 0) & (forecasts < 5)
    assert few.any()
    assert not products[few].any()
    assert errors[few].tolist() == forecasts[few].tolist()
