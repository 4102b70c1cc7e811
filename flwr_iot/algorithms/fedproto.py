"""FedProto (Tan et al., 2022): clients keep their own models, and share only each class's mean embedding."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..strategies import Algorithm, Learner, Payload, Round, Step, Total, Update, Weights

if TYPE_CHECKING:
    from ..clients import Batch


class FedProto(Algorithm):
    """Pulls each row's embedding towards its class's prototype, which is that class's mean over all clients.

    Each client predicts with its own model. The global model is only their starting point, and never learns.

    Args:
        pull: The paper's λ, the weight of the mean squared distance from the prototype.
    """

    one_model = False

    def __init__(self, pull: float = 1.0) -> None:
        if not pull >= 0:
            raise ValueError("FedProto needs a pull of 0 or more.")
        self.pull = pull

    def init(self, weights: Weights) -> Weights:
        outputs, width = [array for array in weights.values() if array.ndim == 2][-1].shape
        classes = max(2, outputs)
        prototypes, known = np.zeros((classes, width), np.float32), np.zeros(classes, np.float32)
        return {"prototypes": prototypes, "known": known, "started": np.zeros(0, np.uint64)}

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        return Payload(weights, extra={key: state[key] for key in ("prototypes", "known")})

    def client_payload(self, client: int, payload: Payload, state: Weights) -> Payload:
        # A client needs the first model only until it has one of its own.
        return Payload({}, extra=payload.extra) if int(client) in state["started"] else payload

    def blank(self, weights: Weights) -> Payload:
        zeros = self.init(weights)
        return Payload({}, extra={"sums": zeros["prototypes"], "shares": zeros["known"]})

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        counts = client.class_counts(state or payload.weights)
        own = client.train(state or payload.weights, loss=self.loss, given=payload.extra).weights
        sums = np.zeros(payload.extra["prototypes"].shape)
        np.add.at(sums, client.labels().astype(int), client.embeddings(own))
        # The server takes the mean by rows, so these come to sums over all rows, divided alike.
        extra = {"sums": (sums / client.rows).astype(np.float32), "shares": (counts / client.rows).astype(np.float32)}
        return Update({}, client.rows, extra=extra), own

    def loss(self, batch: "Batch") -> Any:
        distances = (batch.embeddings - batch.given["prototypes"][batch.labels]).square().mean(1)
        return batch.loss + self.pull * batch.given["known"][batch.labels] * distances

    def server_step(self, round: Round, total: Total) -> Step:
        sums, shares = total.extra["sums"], total.extra["shares"]
        prototypes, seen = round.state["prototypes"].copy(), shares > 0
        prototypes[seen] = sums[seen] / shares[seen, None]
        used = np.array([int(client) for client, report in round.reports.items() if report.rows], np.uint64)
        known, started = np.maximum(round.state["known"], seen), np.union1d(round.state["started"], used)
        return Step(round.weights, {"prototypes": prototypes, "known": known, "started": started})

    def client_model(self, weights: Weights, state: Weights, client: Learner) -> Weights:
        return state or client.train(weights).weights  # a client that was never asked would have learnt nothing
