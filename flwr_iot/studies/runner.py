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
from .analysis import StudyResult, analyse
from .plan import Entry, entries, read_study
from .trials import Planner, Trial, perform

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
    planned, skipped = _plan(entries(study, home, quick), Planner(data, target, quick))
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
                    _store(out / "runs" / trial.key, result)
                on_run(done := done + 1, len(trials), len(errors))
        found = analyse(
            study,
            [(entry, errors.get(trial.key, trial) if isinstance(trial, Trial) else trial) for entry, trial in planned],
            out,
        )
        found.notices += [f"Left out {case}: its table is not in --data." for case in skipped]
        found.notices += ["This is the quick size: too few rounds and seeds to conclude anything."] * quick

        from .report import study_report

        write_files(out, study_report(found))
    return found


def _plan(wanted: list[Entry], planner: Planner) -> tuple[list[tuple[Entry, Trial | str]], list[str]]:
    """Return each entry with its trial or why it cannot run, and the cases whose table is missing."""
    planned: list[tuple[Entry, Trial | str]] = []
    skipped, refusals = {}, {}
    for entry in wanted:
        try:
            trial = planner.trial(entry)
        except (SettingsError, DataError) as error:
            planned.append((entry, str(error)))
            refusals[str(error)] = error
            continue
        if trial is None:
            skipped[entry.case] = entry.settings["find"]
        else:
            planned.append((entry, trial))
    if not any(isinstance(trial, Trial) for _, trial in planned):
        needs = ", ".join(dict.fromkeys(skipped.values()))
        raise next(iter(refusals.values()), SettingsError(f"--data holds none of this study's tables: {needs}."))
    for cause in refusals:
        LOG.warning("Some runs cannot start: %s", cause)
    return planned, list(skipped)


def _perform_all(
    trials: list[Trial], workers: int | None, address: str | None
) -> Generator[tuple[Trial, dict[str, bytes] | str], None, None]:
    if not trials:
        return
    from ..device.cohort import load_kernels

    load_kernels()
    gpu = any(trial.config.device == "cuda" for trial in trials)
    with open_pool("ray", workers or 0, len(trials), address or "", gpu) as pool:
        tables = {key: pool.put(loaded) for key, loaded in {id(each.loaded): each.loaded for each in trials}.items()}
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


def _store(folder: Path, files: dict[str, bytes]) -> None:
    summary = files.pop(SUMMARY_FILE)
    write_files(folder, files | {SUMMARY_FILE: summary})  # last, because a summary marks a run as finished
