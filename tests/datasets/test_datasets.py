"""Partitions, encodings, shared statistics and the stand-ins."""

import numpy as np
import pandas as pd
import pytest
from helpers import sensors
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler

from flwr_iot import DataError
from flwr_iot.clients.training import dense
from flwr_iot.datasets import dataset
from flwr_iot.datasets.encode import fit_encoder
from flwr_iot.datasets.exchange import exchange
from flwr_iot.datasets.partition import PARTITIONS, Request, share_out
from flwr_iot.datasets.split import Split
from flwr_iot.datasets.statistics import describe, merge
from flwr_iot.datasets.streams import Streams


def load(source=None, **reading):
    return dataset.load(source, dataset.Reading(**reading))


def partition(data, rows, clients, method, rng, alpha=0.5, column=""):
    request, streams = Request(data, rows, clients, rng, alpha, 2, column, True), Streams.of(0 * data.y, None)
    return [client.train for client in share_out(request, method, Split(rows, rows[:0], rows[:0]), streams)]


FEATURES = ("heat", "load", "mode")
DATA = {
    target: load(sensors(), target=target, features=FEATURES, client_column="site")
    for target in ("state", "level", "watts")
}
ALL = np.arange(900)


def rng(seed=0):
    return np.random.default_rng(seed)


def encoded(encoder, features):
    return dense(encoder.expand(encoder.compact(features)))


@pytest.mark.parametrize("method", PARTITIONS)
@settings(max_examples=15)
@given(st.sampled_from(list(DATA)), st.integers(1, 400), st.integers(1, 450), st.integers(0, 99))
def test_each_row_goes_to_exactly_one_client(method, target, rows, clients, seed):
    rows = np.sort(rng(seed).choice(900, rows, replace=False))
    try:
        parts = partition(DATA[target], rows, clients, method, rng=rng(seed))
    except DataError:
        assert clients * (2 if method == "shards" else 1) > len(rows)
        return
    assert len(parts) == clients
    assert sorted(np.concatenate(parts)) == rows.tolist()
    assert method in ("dirichlet", "clusters") or min(map(len, parts)) > 0


def test_hetero_follows_the_papers_shares_and_leaves_enough_for_smote():
    data = load()
    parts = partition(data, np.arange(len(data.y)), 35, "hetero", rng=rng())
    assert min(data.y[part].sum() for part in parts) >= 6
    left, shares = 1.0, []
    for tail in stats.norm.sf(np.abs(rng().standard_normal(35))):
        shares.append(left * tail)
        left -= shares[-1]
    np.testing.assert_allclose(
        [len(part) for part in parts], 18 + np.array(shares) / sum(shares) * (len(data.y) - 35 * 18), atol=2
    )


def test_skewed_has_two_plain_clients_and_two_ranges():
    y = DATA["watts"].y
    first, second, low, high = (y[part] for part in partition(DATA["watts"], ALL, 4, "skewed", rng=rng()))
    assert {len(first), len(second), len(low), len(high)} == {225}
    assert low.max() <= high.min()
    assert min(stats.ks_2samp(part, y).pvalue for part in (first, second)) > 0.05


def test_the_other_partitions_are_as_uneven_as_they_claim():
    data = DATA["state"]

    def spread(method, measure, **more):
        return np.std([measure(part) for part in partition(data, ALL, 10, method, rng=rng(), **more) if len(part)])

    def faults(part):
        return data.y[part].mean()

    assert spread("dirichlet", faults, alpha=0.1) > 5 * spread("dirichlet", faults, alpha=1000)
    assert spread("quantity", len, alpha=0.3) > 50 > spread("iid", len)
    assert spread("shards", faults) > 3 * spread("iid", faults)
    heat = data.features["heat"].to_numpy()
    assert spread("clusters", lambda part: heat[part].mean()) > 3 * spread("iid", lambda part: heat[part].mean())
    ranges = [heat[part] for part in partition(data, ALL, 5, "sorted", rng=rng(), column="Heat")]
    assert np.all(np.diff(np.concatenate(list(map(np.sort, ranges)))) >= 0)


def test_a_partition_can_sort_by_a_column_that_is_no_feature():
    days = pd.date_range("2024-01-01", periods=900)[::-1].strftime("%d/%m/%Y")
    data = load(sensors().assign(seen=days), target="state", sort_by="seen")
    assert partition(data, ALL, 3, "sorted", rng=rng(), column="seen")[0].tolist() == ALL[600:].tolist()


def test_the_encoding_is_scikit_learns():
    features = DATA["state"].features
    expected = np.hstack(
        [
            StandardScaler().fit_transform(features[["heat", "load"]]),
            OneHotEncoder(sparse_output=False).fit_transform(features[["mode"]]),
        ]
    )
    np.testing.assert_allclose(encoded(fit_encoder(describe(features)), features), expected, atol=1e-5)
    encoder = fit_encoder(describe(features[["heat"]], ALL[:800]), quantiles=True)
    splines = SplineTransformer(degree=1, knots=np.array(encoder.features[0].knots)[:, None]).fit_transform(
        features[["heat"]]
    )
    np.testing.assert_allclose(encoded(encoder, features)[:, 1:], splines, atol=1e-5)


def test_registers_are_one_hot_in_bins():
    registers = pd.DataFrame({"a": [0, 999, 1000, 65_535.0] * 5, "b": [5, 2500, np.nan, 64_999] * 5})
    x = encoded(fit_encoder(describe(registers), bin_size=1000), registers[:4])
    assert x.shape == (4, 132)
    assert [np.flatnonzero(row).tolist() for row in x] == [[0, 66], [0, 68], [1], [65, 130]]
    with pytest.raises(DataError, match="bins cover"):
        fit_encoder(describe(registers + 1), bin_size=1000)
    with pytest.raises(DataError, match="20,000"):
        fit_encoder(describe(registers), bin_size=1)


def test_missing_values_and_new_categories():
    train = pd.DataFrame({"a": [1.0, 3, np.nan] * 5, "b": pd.Categorical(["x", "y", None] * 5)})
    later = pd.DataFrame({"a": [np.nan, 4], "b": pd.Categorical([None, "z"])})
    assert encoded(fit_encoder(describe(train)), later).tolist() == [[0, 1, 0, 0, 1], [2, 0, 0, 0, 0]]


@given(st.integers(0, 99), st.integers(1, 900))
def test_no_shared_statistic_is_a_reading_or_a_rare_word(seed, rows):
    words = pd.Categorical(["common"] * (rows - 1) + ["secret"])
    features = pd.DataFrame({"a": rng(seed).normal(size=rows), "b": words})
    numbers, counted = describe(features).values()
    assert not np.isin([numbers.mean, *numbers.quantiles], features["a"]).any()
    assert "secret" not in counted.counts


def test_clients_statistics_add_up_to_the_pooled_ones():
    features = DATA["state"].features
    parts = np.split(np.argsort(features["load"].to_numpy()), [100, 500])
    merged, pooled = merge([describe(features, part) for part in parts]), describe(features)
    assert merged["mode"] == pooled["mode"]
    assert (merged["load"].mean, merged["load"].variance) == pytest.approx(
        (pooled["load"].mean, pooled["load"].variance)
    )
    np.testing.assert_allclose(merged["load"].quantiles, pooled["load"].quantiles, atol=1.5)


def test_exchange_widens_bounds_and_counts_rows():
    parts, shared = exchange(np.arange(9.0)[:, None], np.split(np.arange(9), 3), 2)
    assert [sorted(part) for part in parts] == [[0, 1, 2, 3, 5, 6, 8], [0, 2, 3, 4, 5, 6, 8], [0, 2, 3, 5, 6, 7, 8]]
    assert shared == 6


def test_the_stand_ins():
    modbus = load()
    assert (modbus.synthetic, modbus.y.mean(), modbus.fingerprint()) == (True, 0.22, load().fingerprint())
    for _, register in modbus.features.items():
        assert stats.ks_2samp(register[modbus.y == 0], register[modbus.y == 1]).statistic < 0.02
    assert len(load(task="power").y) == 4418
