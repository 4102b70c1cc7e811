"""Flower's own FedAvg and simulation engine, with one core a client and the bare PyTorch training loop."""

import bare_torch
import work
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from flwr_iot.engines.processes import temporary_folder
from flwr_iot.engines.ray_start import private_ray


def answer(message: Message, context: Context) -> Message:
    client = int(context.node_config["partition-id"])
    trained = ArrayRecord(bare_torch.train(message.content["arrays"].to_numpy_ndarrays(), client))
    rows = MetricRecord({"num-examples": work.settings().rows[client]})
    return Message(RecordDict({"arrays": trained, "metrics": rows}), reply_to=message)


def serve(grid: Grid, _context: Context) -> None:
    board, settings = work.Scoreboard(), work.settings()
    strategy = FedAvg(1.0, 0.0, min_train_nodes=settings.clients, min_available_nodes=settings.clients)
    strategy.start(
        grid,
        ArrayRecord(work.arrays("start")),
        settings.rounds,
        evaluate_fn=lambda _, record: board.add(record.to_numpy_ndarrays()),
    )
    board.report()


if __name__ == "__main__":
    client_app, server_app = ClientApp(), ServerApp()
    client_app.train()(answer)
    server_app.main()(serve)
    # Left to start Ray itself, Flower would open it to the network.
    with temporary_folder() as folder, private_ray(len(work.CORES), folder):
        run_simulation(
            server_app, client_app, work.settings().clients, backend_config={"client_resources": {"num_cpus": 1}}
        )
