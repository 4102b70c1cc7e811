import subprocess
import sys

import pytest
from helpers import ROOT, SMALL, cli, environment, flags, model_bytes

from flwr_iot import Config
from flwr_iot.algorithms.catalogue import STRATEGIES
from flwr_iot.clients import REBALANCERS
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.datasets.partition import PARTITIONS
from flwr_iot.datasets.split import SPLITS


def test_the_headline_command(tmp_path):
    command = [
        sys.executable,
        ROOT / "run_sim.py",
        "--strategy",
        "best-local",
        "--clients",
        "35",
        "--hetero",
        "--rounds",
        "3",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=environment(), check=True)
    assert all(
        words in done.stdout
        for words in ("SYNTHETIC", "Round 3/3", "Average precision", "always anomalous", "papers' protocol")
    )
    assert not [line for line in done.stderr.splitlines() if not line.startswith("Compiling")]
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1


def test_help_loads_no_heavy_library_and_shows_groups_defaults_and_examples():
    done = cli("run", "--help-all", PYTHONPROFILEIMPORTTIME="1")
    assert all(words in done.stdout for words in ("Federation", "Faults", "default", "Examples", "best-local"))
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {
        "numpy",
        "flwr",
        "ray",
        "torch",
        "pandas",
    }


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("task", KNOWN_TABLES),
        ("split", SPLITS),
        ("partition", PARTITIONS),
        ("rebalance", REBALANCERS),
        ("strategy", STRATEGIES),
    ],
)
def test_help_names_every_choice(name, table):
    assert [choice for choice in table if choice not in Config.model_fields[name].description] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--clients", "0"], "--clients 0: should be greater than or equal to 1"),
        (["--lr", "nan"], "finite"),
        (["--hidden", "8,x"], "--hidden '8,x'"),
        (["--engine", "rya"], "'ray', 'flower' or 'local'"),
        (["--hetero", "--partition", "iid"], "cannot go with"),
        (["--data", "nothing.csv"], "nothing.csv does not exist"),
        (["--config", "nothing.toml"], "Cannot read nothing.toml"),
        (["--resume", "."], "no run to resume"),
    ],
)
def test_bad_input_gives_one_line_and_status_2_before_ray(arguments, message, tmp_path):
    lines = cli("run", *arguments, status=2, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    (said,) = [line for line in lines if not line.startswith("import time:")]
    assert message in said
    assert not [line for line in lines if line.endswith(" ray")]
    assert not list(tmp_path.iterdir())


def test_keywords_may_have_any_letter_case_but_references_keep_theirs():
    config = Config(rebalance="SMOTE", optimizer="RMSprop", strategy="plugs:Halving")
    assert (config.rebalance, config.optimizer, config.strategy) == ("smote", "rmsprop", "plugs:Halving")


def test_a_failed_run_has_status_1(table, tmp_path):
    done = cli("run", *flags(SMALL | {"data": table, "mods": "plugs:all_raise"}), status=1, cwd=tmp_path)
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.splitlines()[-1].startswith("Error: No client succeeded")


def test_flags_override_a_config_file(run, tmp_path):
    cli("run", "--config", run().folder / "config.toml", "--rounds", 2, "--no-keep-best", "--out", tmp_path / "again")
    assert model_bytes(tmp_path / "again") == model_bytes(run(rounds=2, keep_best=False).folder)


def test_the_short_help_fits_two_screens_and_points_to_the_rest():
    text = cli("run", "--help", COLUMNS="100").stdout
    assert len(text.splitlines()) <= 60
    assert "--help-all" in text
    assert "--server-lr" not in text


def test_a_flag_drops_the_stored_values_that_followed_from_the_old_one(run, tmp_path):
    stored = run().folder / "config.toml"
    cli("run", "--config", stored, "--server-optimizer", "momentum", "--out", tmp_path / "again")
    assert model_bytes(tmp_path / "again") == model_bytes(run(server_optimizer="momentum").folder)


def test_arguments_reach_one_of_flowers_strategies(table, tmp_path):
    words = flags(SMALL | {"data": table, "clients": 7, "strategy": "flwr.serverapp.strategy:Bulyan"})
    cli("run", *words, "--set", "num_malicious_nodes=1", "--out", tmp_path / "one")
    assert "num_malicious_nodes = 1" in (tmp_path / "one/config.toml").read_text()
    said = cli("run", *words, "--set", "num_malicious=1", status=2, cwd=tmp_path).stderr
    assert "Did you mean 'num_malicious_nodes'" in said
