"""Nothing that is read off one client's cells reaches a private model or its exports."""

import numpy as np
import pandas as pd
import pytest
from helpers import prepared

from flwr_iot import Config, SettingsError, export, predict
from flwr_iot.simulation import Run

ROWS = 900
PRIVATE = {"client_per_file": True, "split": "time", "window": 0, "engine": "local", "epsilon": 8}


def log(seed):
    """Synthetic, in whole numbers and on days that no month ends before, so that its cells settle no notation."""
    rng = np.random.default_rng(seed)
    heat, time = rng.integers(20, 90, ROWS), pd.date_range("2026-01-01", periods=ROWS, freq="min")
    columns = {"heat": heat, "fan": rng.integers(0, 2, ROWS), "meter": np.cumsum(rng.integers(1, 9, ROWS))}
    state = np.where(heat > 70, "hot", "ok")
    return pd.DataFrame({"time": time.strftime("%d/%m/%Y %H:%M"), **columns, "watts": 3 * heat, "state": state})


def written(folder, odd=lambda table: table):
    folder.mkdir()
    for seed, name in enumerate("pqr"):
        (odd(log(seed)) if name == "p" else log(seed)).to_csv(folder / f"{name}.csv", index=False, sep=";")
    return folder


def with_cells(**cells):
    """Change two of a client's training rows."""
    return lambda table: table.assign(
        **{name: table[name].astype(object).mask(table.index.isin([17, 18]), cell) for name, cell in cells.items()}
    )


def in_celsius(table):
    return table.assign(heat=table["heat"].astype(str) + " °C", watts=table["watts"].astype(str) + " W")


def reset_often(table):
    return table.assign(meter=table["meter"].mask((table.index < 600) & (table.index % 5 == 0), 0))


WATTS = {"target": "watts", "features": "heat,fan"}


@pytest.mark.parametrize(
    ("odd", "settings"),
    [
        (in_celsius, WATTS),
        (with_cells(heat="40,5", watts="121,5"), WATTS),
        (with_cells(heat="1,040.5"), WATTS),
        (with_cells(fan="on"), WATTS | {"missing": "-777"}),
        (with_cells(time="13/01/2025 00:00"), WATTS),
        (reset_often, {"unsupervised": True, "autoencoder": True, "features": "heat,meter"}),
    ],
    ids=["unit", "decimal comma", "thousands", "switch in words", "order of dates", "running total"],
)
def test_one_clients_cells_change_a_plain_models_table_and_not_a_private_ones(tmp_path, odd, settings):
    folders = written(tmp_path / "plain"), written(tmp_path / "odd", odd)

    def tables(**more):
        return [prepared(Config(data=each, **PRIVATE | settings | more)).plan.blueprint.table for each in folders]

    usual, changed = tables(epsilon=None)
    assert usual != changed
    usual, changed = tables()
    assert usual == changed


def test_no_file_of_the_model_names_a_unit_and_it_still_reads_such_a_table(tmp_path):
    folder = written(tmp_path / "odd", lambda table: with_cells(heat="40,5 °C")(in_celsius(table)))
    with Run.new(Config(data=folder, **PRIVATE | WATTS, rounds=1, compare=False, out=tmp_path / "run")) as run:
        results = run.finish(report=False)
    for path in (results.folder / "model.json", *(export(results, tmp_path / name) for name in ("m.h", "m.onnx"))):
        assert not any(spelling in path.read_bytes() for spelling in ("°C".encode(), rb"\u00b0C"))
    tables = folder / "p.csv", log(0)
    theirs, plain = (predict(results, table, client="p.csv").frame["prediction"][20:] for table in tables)
    assert theirs.tolist() == plain.tolist()


def test_the_users_decimal_mark_is_kept(tmp_path):
    config = Config(data=written(tmp_path / "odd", with_cells(heat="40,5")), **PRIVATE | WATTS, decimal=",")
    assert {column.decimal for column in prepared(config).plan.blueprint.table.columns} == {","}


def test_a_code_that_was_found_in_a_clients_rows_is_refused(tmp_path):
    settings = PRIVATE | WATTS | {"data": written(tmp_path / "odd", with_cells(heat=-777))}
    with pytest.raises(SettingsError, match="--missing=-777"):
        prepared(Config(**settings))
    assert prepared(Config(**settings, missing="-777")).plan.blueprint.table.columns[0].missing == (-777,)


def test_a_label_that_only_a_client_has_is_refused_or_left_unnamed(tmp_path):
    settings = PRIVATE | {"data": written(tmp_path / "odd", with_cells(state="sabotage")), "target": "state"}
    with pytest.raises(SettingsError, match="'sabotage' is only in the clients' rows"):
        prepared(Config(**settings))
    assert "sabotage" not in prepared(Config(**settings, normal="ok")).plan.blueprint.model_dump_json()
