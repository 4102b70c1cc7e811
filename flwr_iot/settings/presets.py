"""The presets. Each has values for all tables, and then for those that a label describes; later ones win."""

from typing import Any

Preset = dict[str, dict[str, Any]]

# fmt: off
PRESETS: dict[str, Preset] = {
    "papers": {
        "all": {
            "optimizer": "rmsprop", "lr": 0.001, "clip_norm": 0.0, "loss": "mse", "quantiles": False, "window": 0,
            "personal": "none", "bound": False, "server_optimizer": "plain", "smoothing": 0.0, "tune_threshold": False,
            "keep_best": False, "rounds": 100, "local_epochs": 10, "batch_size": 100, "rebalance": "random",
        },
        "regression": {"rounds": 50, "local_epochs": 1, "batch_size": 32, "hidden": (32, 32)},
    },
    "recipe": {
        "all": {
            "optimizer": "sgd", "lr": 0.1, "clip_norm": 2.0, "loss": "mae", "quantiles": True, "window": "auto",
            "personal": "none", "bound": True, "server_optimizer": "adam", "smoothing": 0.7, "tune_threshold": True,
            "keep_best": True, "rounds": 100, "local_epochs": 5, "batch_size": 16, "rebalance": "none",
        },
        "fleet": {"personal": "auto", "rounds": 50, "local_epochs": 1, "hidden": (64, 64), "quantiles": False},
        # A regression is judged by its last few percent, which clients lose by drifting far from one another.
        "regression": {"rounds": 50, "lr": 0.03, "local_epochs": 1, "batch_size": 32},
        # A forecast's network only corrects a good guess, from rows that overlap. Without decay it learns their noise.
        "forecast": {"lr": 0.2, "weight_decay": 0.002, "hidden": (64, 64), "server_optimizer": "momentum"},
    },
}
# fmt: on

SERVER_ADAM = {"recipe": {"lr": 0.05, "momentum": 0.8, "tau": 1e-4}}
"""Where a preset's Adam differs from Flower's."""
SHORT_LOG_ROWS, ROUNDS_ON_SHORT_LOGS = 1000, {"recipe": 100}
"""With fewer rows a device, a round is few steps, so more rounds are needed."""
WIDEST_HIDDEN = {"recipe": 256}
HISTORY_INPUTS_AT_FULL_RATE = {"recipe": 10}
"""History's inputs rise and fall together, so the rate shrinks as they grow in number, or clients drift apart."""
OTHER_OPTIMIZERS_LR = 0.001
"""A preset's rate suits its own local optimiser alone."""

PRESET_SETTINGS = tuple(
    {name for preset in PRESETS.values() for part in preset.values() for name in part}
    | {"server_lr", "server_momentum"}
)


def preset_values(name: str, labels: set[str]) -> dict[str, Any]:
    return {key: value for label, part in PRESETS[name].items() if label in labels for key, value in part.items()}
