import sys

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, cli, studies_in_process
from scipy import stats

from flwr_iot import SettingsError, study
from flwr_iot.studies import code, plan, runner, statistics
from flwr_iot.studies.trials import TrialPlanner

BASE = {name: value for name, value in SMALL.items() if name != "engine"}


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing them would take longer than the runs. `tests/reports/` looks at them."""
    monkeypatch.setattr("flwr_iot.studies.report.draw_comparison", lambda *arguments: None)


def test_a_study_equals_its_runs_survives_a_failure_and_carries_on(run, table, tmp_path, request):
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
    arms = [
        run(target="watts", strategy="fedavg", optimizer="sgd", lr=0.05, seed=seed, compare=True) for seed in (0, 1)
    ]
    for method, arm in (("centralised", "pooled"), ("alone", "alone")):
        assert errors[method] == pytest.approx(np.mean([each.summary["comparison"][arm]["mae"] for each in arms]))
    assert errors["boosting"] < 6

    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "study/runs").rglob("*.*")}
    request.getfixturevalue("no_figures")
    with studies_in_process():
        wider = study(design | {"seeds": 3, "grid": {"lr": [0.05]}}, tmp_path / "study", data=table)
    assert (len(wider), len(list((tmp_path / "study/runs").iterdir()))) == (12, 12)
    assert {path: path.stat().st_mtime_ns for path in done} == done


def test_a_sweep_chooses_on_the_validation_set(run, table, tmp_path, no_ray, no_figures):
    rates, own = [1e-5, 0.003, 0.01], {"strategy": "fedprox", "sweep": {"set": {"proximal_mu": [0.001, 100.0]}}}
    design = {"seeds": 1, "settings": BASE | {"target": "watts"}, "sweep": {"lr": rates}, "methods": {"prox": own}}
    (row,) = study(design, tmp_path / "study", data=table, workers=1).to_dict("records")
    tried = {
        (lr, mu): run(target="watts", strategy="fedprox", lr=lr, proximal_mu=mu) for lr in rates for mu in (0.001, 100)
    }
    best = min(tried, key=lambda key: tried[key].rounds["mae"].iloc[-1])
    assert (row["lr"], row["set.proximal_mu"], row["mae"]) == (*best, tried[best].holdout["mae"])


def test_a_sweep_and_a_target_go_by_the_models_that_clients_would_use(tmp_path, no_ray, no_figures):
    load, device = np.random.default_rng(0).normal(size=1600), np.repeat(list("abcd"), 400)
    frame = pd.DataFrame({"load": load, "device": device, "label": np.where(device < "c", load, -load)})
    settings = {"target": "label", "client_column": "device", "strategy": "ifca", "rounds": 8, "lr": 0.01}
    design = {"seeds": 1, "target_score": 0.2, "settings": settings, "sweep": {"set.k": [1, 4]}}
    (row,) = study(design, tmp_path / "study", data=frame, workers=1).to_dict("records")
    assert (row["set.k"], row["mae"] < 0.2) == (4, True)
    share = row["rounds_to_target"] / 8
    assert row["simulated_seconds_to_target"] == pytest.approx(share * row["simulated_seconds"])


@pytest.mark.parametrize("own", [{"strategy": "own_method:Own"}, {"model": "own_method.Own"}], ids=str)
def test_a_run_is_done_again_when_any_code_behind_it_changes(table, tmp_path, monkeypatch, own):
    def key():
        settings = BASE | own
        return TrialPlanner(table, None, quick=False).trial(plan.Entry(0, "", "own", 0, settings)).key

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_method", raising=False)
    (tmp_path / "own_method.py").write_text("import own_helper\nfrom flwr_iot.algorithms import Algorithm as Own\n")
    (tmp_path / "own_helper.py").write_text("RATE = 1\n")
    keys = [key(), key()]
    for name in ("own_method.py", "own_helper.py"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "RATE = 2\n")
        keys.append(key())
    monkeypatch.setattr(code, "_our_own", lambda: b"another release")
    assert keys[0] == keys[1]
    assert len({*keys, key()}) == 4


def test_a_grids_value_is_kept_apart_from_the_baseline_of_that_name():
    design = {"seeds": 1, "grid": {"personal": ["none", "alone"]}, "baselines": ["alone"]}
    entries = plan.entries(*plan.read_study(design), quick=False)
    assert [entry.method for entry in entries] == ["none", "personal alone", "alone"]


def test_a_skipped_case_is_named_and_the_report_lists_only_real_settings(table, tmp_path, no_ray, no_figures):
    experiments = [
        {"title": "Here", "settings": {"find": table.name}},
        {"title": "Elsewhere", "settings": {"find_test": "later.csv"}},
    ]
    design = {"seeds": 1, "settings": BASE, "experiment": experiments}
    result = runner.run_study(design, tmp_path, table.parent, None, False, None, None)
    assert result.notices == ["Skipped Elsewhere, because --data holds no later.csv."]
    assert "derived" not in (tmp_path / "report.html").read_text()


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
        "same for all seeds",
        "same for all seeds",
    ]


def test_many_equal_methods_rarely_give_a_winner():
    rng = np.random.default_rng(0)
    studies = [statistics.compare(dict(enumerate(rng.normal(size=(10, 3)))), False) for _ in range(200)]
    assert np.mean([any(each.verdict != "within noise" for each in verdicts.values()) for verdicts in studies]) < 0.09


@pytest.mark.parametrize("name", plan.BUILT_IN)
def test_every_run_of_a_built_in_study_is_valid(name):
    planner = TrialPlanner(None, None, quick=True)
    trials = [planner.trial(entry) for entry in plan.entries(*plan.read_study(name), quick=True)]
    assert {trial.config.rounds for trial in trials if trial} - {None} == {plan.QUICK_ROUNDS}


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"grid": {"client": [1]}}, "Did you mean 'clients'"),
        ({"rounds": 3}, r"belongs under \[settings\]"),
        ({"grid": {"seed": [1]}}, "sets seed itself"),
        ({"settings": {"clients": -1}}, "greater than or equal to 1"),
        ({"methods": {"alone": {}}, "baselines": ["alone"]}, "both a method and a baseline"),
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


@pytest.mark.parametrize(("name", "marked"), [("Synthetic servers", False), ("Servers", True)])
def test_a_synthetic_case_beside_a_real_one_is_always_called_so(table, tmp_path, name, marked, no_ray):
    cases = {"Mine": {"data": str(table), "target": "watts"}, name: {"task": "power"}}
    study({"seeds": 1, "settings": {"rounds": 1}, "cases": cases}, tmp_path / "out")
    assert ("SYNTHETIC" in (tmp_path / "out/report.html").read_text()) == marked
