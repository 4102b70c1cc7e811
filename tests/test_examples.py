"""The examples."""

import re
import shutil
import sys

import pandas as pd
import pytest
from helpers import FLEET, NO_TELEMETRY, ROOT, cli, environment, isolated, small_fleet

from flwr_iot.engines.processes import temporary_folder

EXAMPLES = ROOT / "examples"


def last_score(output):
    return float(re.findall(r"on synthetic data: ([\d.]+)", output)[-1])


def flower_home(tmp_path):
    return environment(
        **NO_TELEMETRY,
        FLWR_HOME=str(tmp_path / "flwr"),
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        TMPDIR=str(tmp_path),
    )


@pytest.mark.parametrize(
    "script", ["classic_sklearn.py", "rebalancing_client.py", "scaffold_app.py", "secure_aggregation.py"]
)
def test_a_script(script, tmp_path):
    assert last_score(isolated([sys.executable, EXAMPLES / script], tmp_path)) > 0.75


def test_the_flwr_run_app(tmp_path):
    app = shutil.copytree(EXAMPLES / "pytorch-best-local", tmp_path / "app")
    with temporary_folder() as short:
        output = isolated(
            ["flwr", "run", app, "--stream", "--federation-config", "num-supernodes=3"],
            tmp_path,
            flower_home(tmp_path) | {"RAY_TMPDIR": str(short)},
        )
    assert "on synthetic data" in output, output
    assert last_score(output) > 0.85


def test_a_method_from_outside_the_package_is_compared_in_a_study(tmp_path):
    source = (EXAMPLES / "own-method/feddyn.py").read_text()
    assert len(source.splitlines()) <= 60
    assert not re.findall(r"[. ]_[a-z]", source)
    shutil.copytree(EXAMPLES / "own-method", tmp_path / "own")
    cli("study", "study.toml", "--quick", "--out", "out", cwd=tmp_path / "own")
    results = pd.read_csv(tmp_path / "own/out/results.csv")
    assert results.loc[results["method"] == "feddyn", "mae"].lt(25).tolist() == [True, True]


def test_a_model_over_raw_windows(run, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    data = small_fleet(4, 900, shifted="flow")
    results = run(FLEET, data=data, model="windowed:convolution", window=8, personal="scale", rounds=8)
    assert results.holdout["roc_auc"] > 0.8
