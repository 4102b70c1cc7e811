"""Runs a study's trials on Ray, skipping those that its folder holds already."""

from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from ..engines import open_pool
from ..engines.pool import Job, as_completed
from ..errors import LOG, DataError, RunFailedError, SettingsError
from ..settings.config import FORMAT, PATHS, Config
from ..settings.files import read_toml
from ..store.folder import owned, refuse_used, write_files
from ..store.layout import SUMMARY_FILE
from ..store.writing import write_run
from .analysis import Planned, StudyResult, analyse
from .plan import FINDERS, Entry, Study, entries, read_study
from .trials import Trial, TrialPlanner, perform

MARKER = "study-format.toml"
OnRun = Callable[[int, int, int], None]
"""Gets the runs that have ended, all runs, and the failed ones."""


def run_study(
    source: str | Path | dict[str, Any],
    out: Path,
    data: Any,
    target: str | None,
    quick: bool,
    workers: int | None,
    ray_address: str | None,
    on_run: OnRun = lambda *counts: None,
) -> StudyResult:
    study, home = read_study(source)
    if (out / MARKER).is_file():
        read_toml(out / MARKER)  # refuses a format that we cannot read
    else:
        refuse_used(out)
    planned, skipped = _plan(study, entries(study, home, quick), TrialPlanner(data, target, quick))
    trials = {trial.key: trial for _, trial in planned if isinstance(trial, Trial)}
    with owned(out):
        write_files(out, {MARKER: f"format = {FORMAT}\n".encode()})
        to_do = [trial for key, trial in trials.items() if not (out / "runs" / key / SUMMARY_FILE).exists()]
        errors: dict[str, str] = {}
        on_run(done := len(trials) - len(to_do), len(trials), 0)
        with closing(_perform_all(to_do, workers, ray_address)) as results:
            for trial, result in results:
                if isinstance(result, str):
                    errors[trial.key] = result
                else:
                    write_run(out / "runs" / trial.key, result)
                on_run(done := done + 1, len(trials), len(errors))
        outcomes = [
            (entry, errors.get(trial.key, trial) if isinstance(trial, Trial) else trial) for entry, trial in planned
        ]
        found = analyse(study, outcomes, out)
        found.notices += [f"Skipped {name}, because --data holds no {table}." for name, table in skipped.items()]
        if quick:
            found.notices.append("This was a quick try, with too few rounds and seeds to conclude anything.")

        from .report import study_report

        write_files(out, study_report(found))
    return found


def _plan(study: Study, wanted: list[Entry], planner: TrialPlanner) -> tuple[list[Planned], dict[str, str]]:
    """Return each entry with its trial or why it cannot run, and each skipped case with the table that it lacks."""
    planned: list[Planned] = []
    skipped, refusals = {}, {}
    for entry in wanted:
        try:
            trial = planner.trial(entry)
        except (SettingsError, DataError) as error:
            planned.append((entry, str(error)))
            refusals[str(error)] = error
            continue
        if trial is None:
            name = entry.case or study.experiments[entry.experiment].title
            skipped[name] = " and ".join(filter(None, map(entry.settings.get, FINDERS)))
        else:
            planned.append((entry, trial))
    if not any(isinstance(trial, Trial) for _, trial in planned):
        needs = ", ".join(dict.fromkeys(skipped.values()))
        raise next(iter(refusals.values()), SettingsError(f"--data holds none of this study's tables: {needs}."))
    for cause in refusals:
        LOG.warning("Some runs cannot start: %s", cause)
    return planned, skipped


def _perform_all(
    trials: list[Trial], workers: int | None, address: str | None
) -> Generator[tuple[Trial, dict[str, bytes] | str], None, None]:
    if not trials:
        return
    from ..device.cohort import load_kernels

    load_kernels()
    gpu = any(trial.config.device == "cuda" for trial in trials)
    with open_pool("ray", workers or 0, len(trials), address or "", gpu) as pool:
        distinct = {id(trial.loaded): trial.loaded for trial in trials}
        tables = {key: pool.put(table) for key, table in distinct.items()}
        jobs = [
            Job(trial, perform, (_without_rows(trial.config), tables[id(trial.loaded)], trial.baseline))
            for trial in sorted(trials, key=lambda trial: -trial.work)  # so that no core idles at the end
        ]
        for trial, future in as_completed(pool, jobs):
            try:
                result = future.result()
            except (RunFailedError, MemoryError) as error:
                result = (str(error) or "out of memory").strip().splitlines()[-1]
            yield trial, result


def _without_rows(config: Config) -> Config:
    """Its table has been read, and travels once for all runs."""
    given = {name: getattr(config, name) for name in PATHS}
    return config.but(**{name: pd.DataFrame() for name, data in given.items() if not isinstance(data, str | None)})
