"""Ways to work a single reading out of what devices say before round 1. Each must fail."""

import numpy as np
import pandas as pd
import pytest
from helpers import prepared

from flwr_iot import Config, SettingsError
from flwr_iot.device import probe

LEVEL = 87.654321


def fleet(rows=300):
    """Synthetic. A longer one begins with the rows of a shorter one."""
    noise = np.random.default_rng(0).normal(size=(3, 400, 3))[:, :rows].reshape(-1, 3)
    table = pd.DataFrame(noise, columns=["a", "b", "y"]).assign(device=np.repeat(list("pqr"), rows))
    return table.assign(time=np.tile(pd.date_range("2026-01-01", periods=rows, freq="min"), 3))


@pytest.fixture
def set_up(tmp_path):
    def set_up(table, **settings):
        table.to_csv(tmp_path / "fleet.csv", index=False)
        reading = {"data": tmp_path / "fleet.csv", "target": "y", "client_column": "device", "split": "time"}
        return prepared(Config(**reading, engine="local", **{"window": 0} | settings))

    return set_up


def test_a_spike_in_a_flat_column_is_not_its_mean_times_its_count(set_up):
    table = fleet()
    table.loc[table["device"] == "p", "b"] = 0.0
    table.loc[17, "b"] = LEVEL
    said = set_up(table).described[0].features["b"]
    assert (said.mean, said.variance, set(said.quantiles)) == (0, 0, {0})


def test_two_surveys_of_a_growing_table_differ_by_five_rows_or_none(set_up):
    readings, counts = fleet(400)["a"].to_numpy(), set()
    for rows in range(300, 309):
        said = set_up(fleet(rows)).described[0]
        column = said.features["a"]
        assert column.mean == pytest.approx(readings[: column.count].mean())
        counts |= {column.count, said.y.count}
    assert set(np.diff(sorted(counts))) == {5}


def test_the_mark_of_one_missing_cell_picks_no_row_out_of_the_sums_of_products(set_up):
    table = fleet()
    table.loc[[17, *range(300, 600, 4)], "b"] = np.nan
    setup = set_up(table)
    blueprint, log = setup.plan.blueprint, setup.logs.shelves[0].result().log(0)
    question = probe.Moments(rule=setup.plan.rule, blueprints=[blueprint], every=1, every_judged=1, most=1000)
    (sums,) = question.answer(log).arrays
    ((fit, _),) = question._encoded(log)
    (mark,) = np.flatnonzero(np.count_nonzero(fit.features[:, :4] != fit.features[0, :4], axis=0) == 1)
    usual, step = fit.features[0, mark], np.ptp(fit.features[:, mark])

    def recovered(products):
        return (products[mark, 1] - usual * products[0, 1]) / step

    assert recovered(fit.features.T @ fit.features) == pytest.approx(fit.features[17, 1])
    assert recovered(sums / probe.ONE) == pytest.approx(0, abs=1e-4)


def test_a_private_model_carries_no_code_that_was_found_in_a_clients_rows(set_up):
    table = fleet()
    table.loc[[17, 18], "b"] = -777
    with pytest.raises(SettingsError, match="--missing=-777"):
        set_up(table, epsilon=8)
    assert set_up(table, epsilon=8, missing="-777").plan.blueprint.table.columns[1].missing == (-777,)
