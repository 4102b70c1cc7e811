import numpy as np
import pytest
from helpers import SMALL, cli
from scipy import stats

from flwr_iot import SettingsError, study
from flwr_iot.studies import plan, statistics
from flwr_iot.studies.tasks import Planner

BASE = {name: value for name, value in SMALL.items() if name != "engine"}


def test_a_study_equals_its_runs_survives_a_failure_and_carries_on(run, table, tmp_path):
    design = {
        "seeds": 2,
        "settings": BASE | {"target": "watts", "strategy": "fedavg", "optimizer": "sgd"},
        "grid": {"lr": [0.05, 1e6]},
        "baselines": ["centralised", "alone", "boosting"],
        "target_score": 15,
    }
    first = study(design, tmp_path / "study", data=table)
    assert first["error"].str.contains("diverged").fillna(False).tolist() == (first["lr"] == 1e6).tolist()
    alone = run(target="watts", strategy="fedavg", optimizer="sgd", lr=0.05, seed=1)
    row = first.set_index(["method", "seed"]).loc["lr 0.05", 1]
    assert (row["mae"], row["rounds_to_target"]) == (alone.holdout["mae"], (alone.rounds["mae"] <= 15).idxmax() + 1)
    assert row["bytes"] == 3 * 4 * 2 * sum(array.nbytes for array in alone.model.weights.values())
    errors = first.groupby("method")["mae"].mean()
    assert max(errors["centralised"], errors["boosting"]) < 6 < errors["alone"]

    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "study/runs").rglob("*.*")}
    wider = study(design | {"seeds": 3, "grid": {"lr": [0.05]}}, tmp_path / "study", data=table)
    assert (len(wider), len(list((tmp_path / "study/runs").iterdir()))) == (12, 12)
    assert {path: path.stat().st_mtime_ns for path in done} == done


def test_intervals_and_verdicts_agree_with_scipy():
    rng = np.random.default_rng(0)
    for _ in range(50):
        differences = rng.normal(0.8, 1, 5)
        test = stats.ttest_1samp(differences, 0)
        assert differences.mean() + statistics.half_width(differences) == pytest.approx(test.confidence_interval().high)
        assert (statistics.compare({"a": differences}, False)["a"].verdict != "within noise") == (test.pvalue < 0.05)
    clear = np.array([1.0, 1.1, 0.9])
    verdicts = statistics.compare(
        {"up": clear, "down": -clear, "two": clear[:2], "same": 0 * clear, "coarse": np.ones(3)}, lower_is_better=True
    )
    assert [each.verdict for each in verdicts.values()] == [
        "worse",
        "better",
        "too few seeds",
        "within noise",
        "within noise",
    ]


def test_many_equal_methods_rarely_give_a_winner():
    rng = np.random.default_rng(0)
    studies = [statistics.compare(dict(enumerate(rng.normal(size=(10, 3)))), False) for _ in range(200)]
    assert np.mean([any(each.verdict != "within noise" for each in verdicts.values()) for verdicts in studies]) < 0.09


@pytest.mark.parametrize("name", plan.BUILT_IN)
def test_every_run_of_a_built_in_study_is_valid(name):
    planner = Planner(None, None, quick=True)
    tasks = [planner.task(entry) for entry in plan.entries(*plan.read_study(name), quick=True)]
    assert {task.config.rounds for task in tasks if task} == {plan.QUICK_ROUNDS}


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"grid": {"client": [1]}}, "Did you mean 'clients'"),
        ({"rounds": 3}, r"belongs under \[settings\]"),
        ({"grid": {"seed": [1]}}, "sets seed itself"),
        ({"settings": {"clients": -1}}, "greater than or equal to 1"),
        ({"seeds": 1000, "grid": {"lr": list(range(1000))}}, "which is the limit"),
    ],
)
def test_a_bad_study_is_refused_at_once(design, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        study(design, tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_the_command_reports_a_failed_run_with_status_1(table, tmp_path):
    (tmp_path / "s.toml").write_text(
        f"seeds = 1\ngrid.clients = [2, 9000]\n[settings]\ndata = '{table}'\ntarget = 'watts'\nrounds = 1"
    )
    assert (
        "cannot be shared among 9,000" in cli("study", tmp_path / "s.toml", "--out", tmp_path / "out", status=1).stdout
    )
    assert "Failed runs" in (tmp_path / "out/report.html").read_text()
