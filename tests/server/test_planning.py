"""The server plans from what devices say, and holds rows only where a method needs some."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import FLEET, model_bytes, plain_sums, prepared, small_fleet

from flwr_iot import Config
from flwr_iot.server import table
from flwr_iot.server.planning import chosen_window
from flwr_iot.simulation import Run

PUMPS = small_fleet(5, 600)


@pytest.mark.parametrize(
    ("changes", "rows"),
    [({}, 0), ({"strategy": "fedavg"}, 0), ({"unsupervised": True, "rounds": 1}, 0), ({"strategy": "best-local"}, 300)],
    ids=str,
)
def test_the_server_holds_rows_only_where_the_method_needs_them(run, changes, rows):
    assert run(FLEET, data=PUMPS, split="time", **changes).summary["server_rows"] == rows


@plain_sums()
def test_the_encoding_is_that_of_the_pooled_training_rows():
    setup = prepared(Config(**FLEET, data=PUMPS, personal="none"))
    for feature in setup.plan.blueprint.encoder.features:
        readings = PUMPS[feature.name].to_numpy()[setup.split.train]
        assert (feature.mean, feature.scale) == pytest.approx((readings.mean(), readings.std()))


def test_one_devices_wild_readings_do_not_spoil_the_encoding(run):
    wild = PUMPS.assign(flow=PUMPS["flow"] * np.where(PUMPS["device"] == "pump-02", 1e4, 1))
    results = run(FLEET, data=wild, personal="none")
    flow = next(feature for feature in results.model.blueprint.encoder.features if feature.name == "flow")
    assert flow.scale == pytest.approx(wild["flow"][wild["device"] != "pump-02"].std(), rel=0.1)
    assert "pump-02 (flow)" in " ".join(results.summary["events"])


def test_devices_too_small_to_share_statistics_are_still_standardised(run):
    tiny = PUMPS[:1000].assign(device=np.arange(1000) // 5)
    results = run(FLEET, data=tiny, target="current", split="random")
    assert results.summary["server_rows"] == results.summary["rows"]["train"] == 600
    assert results.model.blueprint.centre == pytest.approx(tiny["current"].mean(), rel=0.02)


def test_a_table_that_comes_in_blocks_gives_the_same_run(run, tmp_path):
    frame = PUMPS.sort_values("time").assign(
        mode=lambda frame: np.where(frame.index % 600 < 100, "early", frame.index % 2)
    )
    config = Config(**FLEET, data=frame, out=tmp_path / "blocks")
    whole = table.read(config)
    (data,) = whole.own_blocks()
    blocks = replace(whole, own_blocks=lambda: (data.take(slice(top, top + 701)) for top in range(0, len(frame), 701)))
    with Run(config, blocks) as in_blocks:
        in_blocks.finish(report=False)
    expected = run(FLEET, data=frame).folder
    assert model_bytes(config.out) == model_bytes(expected)
    assert (config.out / "holdout.csv").read_bytes() == (expected / "holdout.csv").read_bytes()
    assert in_blocks.setup.fingerprint == prepared(config).fingerprint


@pytest.mark.parametrize(
    ("losses", "window"),
    [((100, 99, 101, 110), 0), ((100, 60, 70, 80), 12), ((100, 63.5, 64.1, 63.6), 108), ((100, 97.5, 99, 99), 12)],
)
def test_history_must_clearly_help_and_a_near_tie_goes_to_the_longer_window(losses, window):
    by_choice = {(each, True): loss for each, loss in zip((0, 12, 36, 108), losses, strict=True)}
    assert chosen_window(by_choice | {(each, False): 200 for each in (0, 12, 36, 108)}) == window
