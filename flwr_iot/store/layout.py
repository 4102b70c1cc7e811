"""The files of a run's folder."""

from pathlib import Path

from .model_files import DESCRIPTION_FILE, PERSONAL_FILE, WEIGHTS_FILE

CONFIG_FILE, ROUNDS_FILE, CLIENTS_FILE = "config.toml", "rounds.csv", "clients.csv"
CHECKPOINT_FILE, COMPARISON_FILE = "checkpoint.safetensors", "comparison.safetensors"
SUMMARY_FILE, HOLDOUT_FILE, REPORT_FILE = "summary.json", "holdout.csv", "report.html"
EXPORT_FILES = ("model.onnx", "model.h")

# The summary goes first, since it marks a run as finished.
_RESULTS = (SUMMARY_FILE, DESCRIPTION_FILE, WEIGHTS_FILE, PERSONAL_FILE, HOLDOUT_FILE, REPORT_FILE, *EXPORT_FILES)
_DRAWN = {"figures": (".svg", ".png"), "tables": (".csv", ".tex")}


def clear_results(folder: Path) -> None:
    """Remove what describes a model that more rounds are about to replace, and what a killed writer left."""
    for name in _RESULTS:
        (folder / name).unlink(missing_ok=True)
    drawn = [path for name, endings in _DRAWN.items() for path in folder.glob(f"{name}/*") if path.suffix in endings]
    for path in (*drawn, *folder.glob(".*.partial")):
        path.unlink()
