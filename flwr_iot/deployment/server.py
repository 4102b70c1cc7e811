"""The `ServerApp` of a real federation. Its run config holds settings, and `data` is the server's own file."""

import json
import time
from logging import INFO
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from .. import metrics
from ..attendance import Attendance
from ..checks import check, check_quorum
from ..config import FORMAT, Config
from ..datasets import Dataset, merge, split
from ..datasets.statistics import Numbers
from ..engines import VirtualGrid
from ..engines.remote import RemoteEngine
from ..errors import RunFailedError, SettingsError
from ..faults import LASTING_FAULTS
from ..folder import owned, refuse_used, write_files
from ..job import draw_blueprint
from ..judge import Judge
from ..model import Model
from ..recorder import Recorder
from ..resolve import read_data, resolve
from ..results import SUMMARY_FILE
from ..seeds import generator
from ..server import Server
from .exchange import Description, Plan, Question

# The noise of --dp-noise is seeded, which suits a simulation and would protect nobody.
_SIMULATION_ONLY = (
    *LASTING_FAULTS, "dropout", "round_timeout", "dp_noise", "mods", "exchange", "partition", "client_column",
    "client_per_file", "engine", "workers", "ray_address",
)  # fmt: skip

server_app = ServerApp()


def _settings(run_config: dict[str, Any]) -> Config:
    # Flower overrides only the keys that an app declares, so an empty one stands for a setting left out.
    config = Config.checked({name: value for name, value in run_config.items() if value != ""}, "The run config: ")
    for name in ("data", "out", "clients"):
        if getattr(config, name) is None:
            raise SettingsError(f"The run config needs {name}.")
    for name in config.model_fields_set & set(_SIMULATION_ONLY):
        raise SettingsError(f"{name} belongs to simulations, and cannot be set in a deployment.")
    check(config)
    return config


def _wait_for_nodes(grid: Grid, config: Config) -> list[int]:
    deadline = time.monotonic() + config.client_timeout
    while len(nodes := sorted(grid.get_node_ids())) < (config.clients or 0):
        if time.monotonic() > deadline:
            raise RunFailedError(
                f"{len(nodes)} of the {config.clients} nodes connected within {config.client_timeout:g} s."
            )
        time.sleep(0.5)
    return nodes


def _ask(grid: Grid, action: str, contents: dict[int, RecordDict], timeout: float) -> dict[int, RecordDict]:
    messages = [Message(content, node, f"query.{action}") for node, content in contents.items()]
    replies = {reply.metadata.src_node_id: reply for reply in grid.send_and_receive(messages, timeout=timeout)}
    for node in contents:
        if node not in replies or replies[node].has_error():
            raise RunFailedError(
                f"Node {node} failed the first exchange: "
                f"{replies[node].error.reason if node in replies else 'no reply'}."
            )
    return {node: reply.content for node, reply in replies.items()}


def _server_rows(config: Config, data: Dataset) -> tuple[Any, Any]:
    """Divide the server's rows between the global test set and the hold-out, in the settings' proportions."""
    if not config.holdout:
        return np.arange(len(data.y)), np.arange(0)
    share = config.holdout / (config.holdout + (config.global_test or 0))
    rows = split(data, config.split, share, 0, rng=generator(config.seed, "split"))
    return rows.train, rows.global_test


@server_app.main()
def _main(grid: Grid, context: Context) -> None:
    config = _settings(dict(context.run_config))
    assert config.out is not None
    refuse_used(folder := config.out)
    data = read_data(config)
    nodes = _wait_for_nodes(grid, config)
    config = resolve(config.but(clients=len(nodes)), data)
    check_quorum(config, len(nodes))
    test, holdout = _server_rows(config, data)

    numeric = {name: column.dtype != "category" for name, column in data.features.items()}
    question = Question(numeric=numeric, target=data.target, normal_only=config.autoencoder, decimal=config.decimal)
    answers = _ask(grid, "describe", dict.fromkeys(nodes, question.record()), config.client_timeout)
    described = dict(sorted(((node, Description.read(answers[node])) for node in nodes), key=lambda each: each[1].name))
    statistics = (
        merge([each.features for each in described.values()]),
        Numbers.merge([each.y for each in described.values()]),
    )
    config, blueprint = draw_blueprint(config, data, *statistics)
    settings = config.but(data=None).stored()
    plans = {
        node: Plan(question=question, settings=settings, blueprint=blueprint, client=client).record()
        for client, node in enumerate(described)
    }
    _ask(grid, "plan", plans, config.client_timeout)

    values = blueprint.encoder.compact(data.features)
    server = Server(config, blueprint, Judge(config, blueprint, values[test], data.y[test]), len(nodes))
    recorder, headline = Recorder(folder, server, data.fingerprint()), metrics.headline(data.target.kind)

    def listener(row: dict[str, Any], attendance: Attendance) -> None:
        recorder.record(row, attendance)
        log(INFO, "Round %s: %s %s, from %s nodes", row["round"], headline, row[headline], row["took_part"])

    with owned(folder):
        recorder.begin()
        server.run(VirtualGrid(RemoteEngine(grid, dict(enumerate(described))), range(len(nodes))), listener)
        model, scored = (
            Model(blueprint, server.progress.final or {}, server.progress.threshold),
            holdout if len(holdout) else test,
        )
        client_rows = [each.rows for each in described.values()]
        summary = {
            "format": FORMAT,
            "synthetic": False,
            "rows": {
                "total": sum(client_rows) + len(values),
                "train": sum(client_rows),
                "global_test": len(test),
                "holdout": len(holdout),
            },
            "holdout": metrics.measure(data.target.kind, data.y[scored], model.scores(values[scored]), model.threshold),
            "selected_on": not len(holdout),
            "features": list(data.features),
            "left_out": data.left_out,
            "notes": data.notes,
            "client_names": [each.name for each in described.values()],
            "client_rows": client_rows,
        }
        write_files(folder, model.files() | {SUMMARY_FILE: json.dumps(summary, indent=1).encode()})
    log(INFO, "Final scores: %s. The model is in %s.", summary["holdout"], folder)
