"""No setting is ignored in silence, and any small case runs or is refused."""

import tomllib
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, model_bytes, sensors, small_fleet
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_iot import Config, DataError, RunFailedError, SettingsError
from flwr_iot.algorithms.catalogue import PERSONAL, STRATEGIES
from flwr_iot.clients import REBALANCERS
from flwr_iot.datasets.partition import PARTITIONS
from flwr_iot.datasets.split import SPLITS
from flwr_iot.server.setup import prepare
from flwr_iot.simulation import Run
from flwr_iot.store.settings_file import read_settings

TABLE = sensors(1300).assign(load=lambda frame: frame["load"].mask(frame.index % 9 == 0, 50.0))
TINY = {"data": TABLE, "rounds": 4, "engine": "local"}
BASES = {
    "recipe": TINY | {"target": "state", "features": "heat,load,mode", "clients": 5},
    "papers": TINY | {"target": "watts", "features": "heat,load,mode", "strategy": "fedavg"},
    "classes in bins": TINY | {"target": "level", "features": "heat,load", "bin_size": 30_000, "clients": 5},
    "autoencoder": TINY | {"target": "state", "features": "heat,load,mode", "autoencoder": True, "clients": 5},
    "no labels": TINY | {"data": small_fleet(), "client_column": "device", "unsupervised": True, "compare": False},
    "instance": TINY | {"target": "state", "features": "heat,load", "strategy": "plugs:without_hook", "clients": 5},
}
# Another value for each setting, which no base has by default.
OTHER = {
    "task": "weather", "target": "fan", "features": "heat", "exclude": "heat", "client_column": "site",
    "kind": "multiclass",
    "client_per_file": True, "client_per_folder": True, "label_from_file": True, "anomaly": "ok", "normal": "Fault",
    "missing": "50", "columns": "a,b", "pivot": "mode,heat", "time_column": "heat", "split": "blocks",
    "test_data": sensors(99, seed=1), "train_rows": 300, "global_test": 0.3, "holdout": 0.2, "gap": 60, "clients": 3,
    "rounds": 2, "fraction": 0.5, "partition": "quantity", "alpha": 0.1, "shards": 3, "sort_by": "heat", "exchange": 3,
    "compare": True, "strategy": "median", "set": "q=0.5", "window": 5, "personal": "head", "unsupervised": True,
    "detector": "forecast", "autoencoder": True, "false_alarm_rate": 0.2, "bin_size": 20_000, "top_k": 2,
    "proximal_mu": 0.5, "distrust": 0.4, "server_optimizer": "yogi", "server_lr": 0.5, "server_momentum": 0.3,
    "smoothing": 0.3, "min_updates": 6, "select_by": "loss", "patience": 1, "score_clients": True, "rebalance": "smote",
    "local_epochs": 2, "batch_size": 7, "optimizer": "adam", "lr": 0.02, "clip_norm": 0.01, "hidden": "5",
    "model": "plugs:normalised", "mods": "plugs:counting", "compress": "int8", "epsilon": 3, "delta": 0.01,
    "dp_noise": 0.1, "dp_clip": 0.3, "dp_side": "client", "dropout": 0.4, "slow_devices": 0.5, "slow_links": 0.5,
    "slowdown": 3, "step_seconds": 0.5, "bandwidth": 5e3, "round_timeout": 1e-9, "flip_labels": 0.5, "poison": 0.3,
    "attack": "noise", "client_per_column": True, "momentum": 0.5, "weight_decay": 0.1, "seed": 1,
}  # fmt: skip
TOGGLED = {"quantiles": (True, False), "bound": (True, False), "tune_threshold": (True, False), "loss": ("mae", "mse")}
# These promise to change nothing, or act only on a file's spelling, or are covered where their effect can show.
ELSEWHERE = {
    "engine", "workers", "ray_address", "client_timeout", "out", "trainer", "device", "decimal", "data", "preset",
    "keep_best", "derived", "start_from",
    "incidents", "horizon", "profiles",
}  # fmt: skip


def outcome(folder, given):
    """Return all that a run came to, or None if it was refused."""
    try:
        with Run.new(Config(**given, out=folder)) as started:
            results = started.finish(report=False)
    except (SettingsError, DataError, RunFailedError):
        return None
    logs = results.rounds.drop(columns="seconds").to_csv(), results.clients.to_csv()
    return model_bytes(folder), logs, results.summary | {"seconds": 0}, started.server.state.best_rank


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def of(base, name=None, value=None):
        return outcome(tmp_path_factory.mktemp("run"), BASES[base] | ({name: value} if name else {}))

    return cache(of), of


def test_every_setting_is_tried():
    assert OTHER.keys() | TOGGLED.keys() | ELSEWHERE == Config.model_fields.keys()


@pytest.mark.parametrize("base", BASES)
def test_changing_any_one_setting_changes_the_run_or_is_refused(outcomes, base):
    remembered, fresh = outcomes
    assert remembered(base) is not None
    changed = {name: fresh(base, name, value) for name, value in OTHER.items() if value is not BASES[base].get(name)}
    # Said outright, these are what the table gives anyway; and patience need never run out in four rounds.
    ignored = {name for name, result in changed.items() if result == remembered(base)} - {"patience"}
    # The fleet holds no 50, the mod leaves moments alone, and sums draw no random number.
    assert ignored == {"classes in bins": {"kind"}, "no labels": {"missing", "mods", "seed"}}.get(base, set())
    assert sum(result is not None for result in changed.values()) > 15
    for name, values in TOGGLED.items():
        on, off = (fresh(base, name, value) for value in values)
        # Of a detector's sums, bounding caps only the rows, and these devices have alike numbers of them.
        assert on is None or on != off or (base, name) == ("no labels", "bound"), name


@pytest.mark.parametrize(("rows", "more", "rounds"), [(999, {}, 100), (1000, {}, 50), (999, {"epsilon": 8}, 50)])
def test_a_fleet_of_short_logs_gets_more_rounds(rows, more, rounds):
    config = Config(data=small_fleet(3, rows), target="label", client_column="device", window=0, **more)
    assert prepare(config).settings.schedule.rounds == rounds


def test_but_checks_its_changes():
    assert Config(rounds=3).but(hidden="4,5", lr="0.5").model_dump(exclude_unset=True) == {
        "rounds": 3,
        "hidden": (4, 5),
        "lr": 0.5,
    }
    with pytest.raises(SettingsError, match="Did you mean 'rounds'"):
        Config().but(round=3)


def stored(results):
    return tomllib.loads((results.folder / "config.toml").read_text()) | {"derived": None}


def test_a_strategy_changes_nothing_of_a_preset(run):
    recipe = stored(run())
    assert (recipe["server_lr"], recipe["server_momentum"]) == (0.05, 0.8)
    for strategy in ("median", "scaffold", "fedavg"):
        assert stored(run(strategy=strategy, preset="recipe")) == recipe | {"strategy": strategy}
    assert model_bytes(run(strategy="fedavg", preset="recipe").folder) == model_bytes(run().folder)
    assert model_bytes(run(preset="papers").folder) == model_bytes(run(strategy="fedavg").folder)


@pytest.mark.parametrize("strategy", ["median", "best-local", "fednova", "plugs:Halving"])
@pytest.mark.parametrize("more", [{"smoothing": 0.5}, {"server_optimizer": "momentum"}], ids=["smoothing", "momentum"])
def test_the_servers_steps_go_with_any_rule(run, strategy, more):
    assert model_bytes(run(strategy=strategy, **more).folder) != model_bytes(run(strategy=strategy).folder)


@pytest.mark.parametrize(
    "changes", [{"data": small_fleet(6), "split": "client"}, {"data": small_fleet(4, 900)}], ids=range(2)
)
def test_what_auto_chose_is_stored_so_that_the_run_repeats(run, tmp_path, changes):
    first = run(SMALL | {"features": None, "clients": None}, target="label", client_column="device", **changes)
    again = run(dict(first.config) | {"data": changes["data"]})
    assert (model_bytes(again.folder), again.summary["comparison"]) == (
        model_bytes(first.folder),
        first.summary["comparison"],
    )


CELLS = {
    "number": st.floats(-1e12, 1e12) | st.just(np.nan),
    "count": st.integers(0, 3),
    "word": st.sampled_from(["a", "B ", "=1+1", "", None]),
    "flag": st.booleans(),
}
TABLES = st.integers(1, 90).flatmap(
    lambda rows: st.lists(st.sampled_from(list(CELLS)), min_size=2, max_size=4).flatmap(
        lambda kinds: st.fixed_dictionaries(
            {
                name: st.lists(CELLS[kind], min_size=rows, max_size=rows)
                for name, kind in zip("yabc", kinds, strict=False)
            }
        )
    )
)
OPTIONS = {
    "strategy": list(STRATEGIES), "partition": list(PARTITIONS), "split": list(SPLITS), "personal": list(PERSONAL),
    "rebalance": [name for name in REBALANCERS if name != "gan"], "holdout": [0, 0.3], "fraction": [0.01, 0.6],
    "batch_size": [1, 999], "optimizer": ["adam", "sgd"], "hidden": ["1", "3,70,2"], "dropout": [0.5], "poison": [0.3],
    "flip_labels": [0.5], "exchange": [3], "autoencoder": [True], "patience": [1], "bin_size": [30_000],
    "kind": ["binary", "multiclass", "regression"], "select_by": ["loss", "roc_auc", "r2"], "client_column": ["a", "b"],
    "score_clients": [True], "window": [1, 40], "unsupervised": [True], "compare": [True], "epsilon": [2],
    "compress": ["fp16", "int8", "topk"], "train_rows": [9], "preset": ["recipe"], "false_alarm_rate": [0.1],
}  # fmt: skip
CHOICES = st.lists(st.sampled_from([(name, value) for name, values in OPTIONS.items() for value in values]), max_size=4)


def test_any_small_case_runs_or_is_refused_clearly(tmp_path_factory):
    ends = Counter()

    @settings(max_examples=250)
    @given(TABLES, CHOICES.map(dict), st.integers(1, 6))
    def attempt(columns, choices, clients):
        given = {"data": pd.DataFrame(columns), "target": "y", "rounds": 2, "engine": "local"} | choices
        config = Config(
            **given, clients=None if "client_column" in choices else clients, out=tmp_path_factory.mktemp("case")
        )
        try:
            with Run.new(config) as started:
                results = started.finish(report=False)
        except (SettingsError, DataError):
            assert not list(config.out.iterdir())
            ends["refused"] += 1
        except RunFailedError as error:
            assert "diverged" in str(error) or "dropout" in choices
        else:
            assert np.isfinite([score for score in results.holdout.values() if score is not None]).all()
            ends["ran"] += 1

    attempt()
    assert ends["ran"] >= 40


def test_a_bad_value_is_a_settings_error():
    with pytest.raises(SettingsError, match="--rounds -1"):
        Config(rounds=-1)


@pytest.mark.parametrize(
    "change", [{"optimizer": "adam"}, {"window": 0}, {"preset": "papers"}, {"target": "current"}], ids=str
)
def test_stored_settings_with_a_change_are_what_the_user_chose_with_that_change(run, change):
    chosen = {
        "data": small_fleet(3, 1200),
        "target": "label",
        "client_column": "device",
        "rounds": 1,
        "engine": "local",
    }
    first = run(chosen, compare=False, window=36)
    assert first.config.lr < 0.1
    stored = read_settings(first.folder / "config.toml", change | {"data": chosen["data"]})
    expected = prepare(Config(**chosen | {"compare": False, "window": 36} | change)).settings.config.stored()
    assert prepare(Config(**stored)).settings.config.stored() == expected
    assert prepare(first.config.but(**change, data=chosen["data"])).settings.config.stored() == expected
