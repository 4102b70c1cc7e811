"""Each split keeps its promise, `auto` takes the strictest that a table bears, and the audit finds what was planted."""

import numpy as np
import pandas as pd
import pytest
from helpers import prepared, real, sensors, small_fleet, with_rows

from flwr_iot import Config
from flwr_iot.datasets.audit import add_quick_model
from flwr_iot.evaluation.sample import audit_of, sample_of

FLEET = small_fleet(6, 1000)
BY_DEVICE = {"target": "label", "client_column": "device"}
PLAIN = {"target": "state", "features": "heat,load,mode", "clients": 2}


def setup(data, **settings):
    return prepared(Config(data=data, **{"window": 0} | settings))


def test_a_random_split_is_stratified():
    made = setup(sensors(), **PLAIN, split="random")
    assert [len(part) for part in made.split] == [720, 90, 90]
    assert made.rows.y[made.split.test].mean() == pytest.approx(made.rows.y.mean(), abs=0.01)


def test_a_grouped_split_keeps_equal_rows_together():
    split = setup(pd.concat([sensors(300)] * 3), **PLAIN, split="grouped").split
    assert sorted(np.concatenate(split)) == list(range(900))
    assert not set(split.train % 300) & set(split.test % 300)


def test_equal_rows_stay_together_across_devices():
    copies = pd.concat([sensors(400).assign(site=site) for site in "abc"])
    split = setup(copies, **PLAIN | {"clients": None}, client_column="site", split="grouped").split
    assert not set(split.train % 400) & {*split.test % 400, *split.validation % 400}
    assert len(split.test) == pytest.approx(120, abs=40)


@pytest.mark.parametrize("frame", [FLEET, FLEET.sample(frac=1, random_state=0), FLEET.drop(columns="time")])
def test_a_time_split_tests_each_devices_latest_rows_after_a_gap(frame):
    for client in setup(frame, **BY_DEVICE, split="time", window=30).clients:
        train, validation, test = (frame.index[rows] % 1000 for rows in (client.train, client.validation, client.test))
        assert train.max() + 30 < validation.min() <= validation.max() < test.min() - 30
        assert (len(test), test.max()) == (100, 999)


def test_blocks_are_long_and_apart():
    split = setup(FLEET, **BY_DEVICE, split="blocks").split
    for device in range(6):
        train, test = (rows[rows // 1000 == device] for rows in (split.train, split.test))
        assert np.abs(train[:, None] - test).min() > 20
        assert len(test) / (1 + np.sum(np.diff(test) > 1)) >= 50


def test_each_device_is_held_out_once_though_few_have_anomalies(run):
    frame = FLEET.assign(label=FLEET["label"] * FLEET["device"].isin(["pump-01", "pump-02"]))
    made = setup(frame, **BY_DEVICE, split="client")
    folds = [with_rows(made.fold(number)).split for number in range(len(made.division.folds))]
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(6000))
    for fold in folds:
        assert not set(fold.test // 1000) & {*fold.train // 1000, *fold.validation // 1000}
    summary = run(BY_DEVICE, data=frame, split="client", rounds=2, engine="local", compare=False).summary
    assert [client["rows"] for client in summary["per_client"]] == [1000] * 6


def test_a_test_table_is_the_hold_out():
    made = setup(sensors(), **PLAIN, test_data=sensors(77, seed=1))
    assert (made.division.name, made.split.test.tolist()) == ("given", list(range(900, 977)))


AGE = FLEET.groupby("device").cumcount()
EARLY_FAULTS = FLEET.assign(label=AGE.between(100, 300).astype(int))


@pytest.mark.parametrize(
    ("frame", "settings", "expected", "reason"),
    [
        (sensors(3000), PLAIN, "random", "independent"),
        (FLEET.drop(columns=["time", "device"]).sample(frac=1, random_state=0), {"target": "label"}, "random", "indep"),
        (pd.concat([sensors(500)] * 4).sample(frac=1, random_state=0), PLAIN, "grouped", "copies"),
        (FLEET.drop(columns="label"), BY_DEVICE | {"target": "current"}, "time", "alike"),
        (EARLY_FAULTS.drop(columns="time"), BY_DEVICE, "client", "no row of the class"),
        (EARLY_FAULTS, BY_DEVICE, "blocks", "share what happens"),
        (EARLY_FAULTS[:3000], BY_DEVICE, "blocks", "no row of the class"),
        (FLEET.assign(life=1000.5 - AGE**1.1), BY_DEVICE | {"target": "life"}, "client", "outside"),
    ],
)
def test_auto(frame, settings, expected, reason):
    division = setup(frame, **settings).division
    assert division.name == expected
    assert reason in division.explanation


def test_the_papers_keep_their_protocol_on_their_tables_alone():
    assert "papers' protocol" in setup(None, task="weather", strategy="best-local").division.explanation
    assert setup(FLEET, **BY_DEVICE, strategy="best-local").division.name != "random"


def audited(data, **settings):
    made = setup(data, **{"clients": 2, "split": "random"} | settings)
    add_quick_model(found := audit_of(made), sample_of(made)[0], np.random.default_rng(0))
    return found


def test_the_audit_finds_what_was_planted():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame({"a": rng.random(500), "b": rng.random(500), "y": rng.integers(2, size=500)})
    found = audited(pd.concat([noise] * 6), target="y")
    assert (found.memorised, found.conflicting_share, found.seen_share > 0.99) == (True, 0, True)
    twins = pd.concat([noise, noise[:125].assign(y=1 - noise["y"])])
    assert audited(twins, target="y").conflicting_share == 250 / 625
    assert list(audited(noise.assign(tell=noise["y"] + noise["a"] / 9), target="y").giveaways) == ["tell"]
    halves = noise.assign(worn=noise["y"] * (noise["a"] < 0.4), hot=noise["y"] * (noise["a"] > 0.6))
    assert audited(halves, target="y").second_labels == ["worn", "hot"]
    assert not audited(sensors(2000), **PLAIN).findings


def test_the_audit_measures_what_neighbours_give_away_and_says_when_anomalies_are_few():
    shuffled, by_time = (audited(FLEET, **BY_DEVICE, clients=None, split=split) for split in ("random", "time"))
    assert shuffled.neighbours["split"] > 0.9 > 0.5 > by_time.neighbours["split"]
    assert any("Neighbouring rows" in finding for finding in shuffled.findings)
    few = sensors().assign(state=np.arange(900) % 30 == 0)
    assert any("handful" in finding for finding in audited(few, **PLAIN).findings)
    assert any("no row of" in f for f in audited(EARLY_FAULTS, **BY_DEVICE, clients=None, split="time").findings)


@pytest.mark.parametrize(("device", "verdict"), [("Modbus", "Memorised"), ("Fridge", "Near chance")])
def test_the_audit_of_real_tables(device, verdict):
    assert audited(real(f"ton_iot/Train_Test_IoT_{device}.csv")).findings[0].startswith(verdict)


def test_the_audit_finds_skabs_second_label():
    found = audited(real("skab"), target="anomaly", client_per_file=True, clients=None)
    assert found.second_labels == ["changepoint"]
