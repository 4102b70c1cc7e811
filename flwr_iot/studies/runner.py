"""Runs a study's tasks on Ray, skipping those that its folder holds already."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .. import plugins
from ..config import FORMAT, read_toml
from ..datasets import DataError
from ..engines.ray_start import gpu_share, ray_session
from ..errors import LOG, SettingsError
from ..folder import owned, refuse_used, write_files
from ..results import SUMMARY_FILE
from .analysis import Outcome, analyse
from .plan import Entry, entries, read_study
from .tasks import Planner, Task, perform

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
) -> Outcome:
    study, home = read_study(source)
    if (out / MARKER).is_file():
        read_toml(out / MARKER)  # refuses a format that we cannot read
    else:
        refuse_used(out)
    planned, skipped = _plan(entries(study, home, quick), Planner(data, target, quick))
    tasks = {task.key: task for _, task in planned if isinstance(task, Task)}
    with owned(out):
        write_files(out, {MARKER: f"format = {FORMAT}\n".encode()})
        to_do = [task for key, task in tasks.items() if not (out / "runs" / key / SUMMARY_FILE).exists()]
        errors: dict[str, str] = {}
        on_run(done := len(tasks) - len(to_do), len(tasks), 0)
        with closing(_perform_all(to_do, workers, ray_address)) as results:
            for task, result in results:
                if isinstance(result, str):
                    errors[task.key] = result
                else:
                    _store(out / "runs" / task.key, result)
                on_run(done := done + 1, len(tasks), len(errors))
        outcome = analyse(
            study,
            [(entry, errors.get(task.key, task) if isinstance(task, Task) else task) for entry, task in planned],
            out,
        )
        outcome.notices += [f"Left out {case}: its table is not in --data." for case in skipped]
        outcome.notices += ["This is the quick size: too few rounds and seeds to conclude anything."] * quick

        from ..reports.study import study_report

        write_files(out, study_report(outcome))
    return outcome


def _plan(wanted: list[Entry], planner: Planner) -> tuple[list[tuple[Entry, Task | str]], list[str]]:
    """Return each entry with its task or why it cannot run, and the cases whose table is missing."""
    planned: list[tuple[Entry, Task | str]] = []
    skipped, refusals = {}, {}
    for entry in wanted:
        try:
            task = planner.task(entry)
        except (SettingsError, DataError) as error:
            planned.append((entry, str(error)))
            refusals[str(error)] = error
            continue
        if task is None:
            skipped[entry.case] = entry.settings["find"]
        else:
            planned.append((entry, task))
    if not any(isinstance(task, Task) for _, task in planned):
        needs = ", ".join(dict.fromkeys(skipped.values()))
        raise next(iter(refusals.values()), SettingsError(f"--data holds none of this study's tables: {needs}."))
    for cause in refusals:
        LOG.warning("Some runs cannot start: %s", cause)
    return planned, list(skipped)


def _perform_all(
    tasks: list[Task], workers: int | None, address: str | None
) -> Generator[tuple[Task, dict[str, bytes] | str], None, None]:
    if not tasks:
        return
    import ray

    from ..clients.trainers.fused import compile_kernels
    from ..simulation import announce_compiling

    compile_kernels(announce_compiling)
    for reference in {reference for task in tasks for reference in task.config.user_code()}:
        with suppress(SettingsError):  # the run that needs it will say so
            plugins.load(reference)
    waiting = sorted(tasks, key=lambda task: task.work)  # the longest go first, so that no core idles at the end
    with ray_session(workers, len(tasks), address) as count:
        stored = {key: ray.put(data) for key, data in {id(task.data): task.data for task in tasks}.items()}
        remote: Any = ray.remote(num_cpus=1)(perform)
        running: dict[Any, Task] = {}
        try:
            while waiting or running:
                while waiting and len(running) < count:
                    task = waiting.pop()
                    config = (
                        task.config
                        if isinstance(task.config.data, str | None)
                        else task.config.but(data=task.config.data.iloc[:0])
                    )
                    gpus = gpu_share(count, config.device == "cuda")
                    running[remote.options(num_gpus=gpus).remote(config, stored[id(task.data)], task.baseline)] = task
                (ended,), _ = ray.wait(list(running))
                try:
                    result = ray.get(ended)
                except ray.exceptions.RayError as error:
                    result = str(error).strip().splitlines()[-1]
                yield running.pop(ended), result
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


def _store(folder: Path, files: dict[str, bytes]) -> None:
    summary = files.pop(SUMMARY_FILE)
    write_files(folder, files | {SUMMARY_FILE: summary})  # last, because a summary marks a run as finished
