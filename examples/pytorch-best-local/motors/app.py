"""An ordinary Flower app on synthetic motor readings. Only the import and the strategy are flwr-iot's."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch import nn

from flwr_iot.strategies import BestLocal


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))


def readings(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(400, 3, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] * x[:, 1] > 0.3).float()


client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    model, (x, y) = network(), readings(int(context.node_config["partition-id"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


def accuracy(arrays: list) -> float:
    model, (x, y) = network().eval(), readings(1000)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return ((model(x) > 0) == y).float().mean().item()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = BestLocal(score_fn=accuracy, fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord(network().state_dict()), int(context.run_config["rounds"]))
    print(f"Accuracy on synthetic data: {accuracy(result.arrays.to_numpy_ndarrays()):.3f}")
