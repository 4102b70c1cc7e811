"""FedProto (Tan et al., 2022): clients keep their own models, and share only each class's mean embedding."""

from typing import Any

import numpy as np

from ..clients.own_loss import Batch
from ..strategies import Algorithm, Learner, Payload, Round, Step, Total, Update
from ..strategies.updates import Weights


class FedProto(Algorithm):
    """Draws each row's embedding towards its class's prototype, the mean over all the clients' rows of that class.

    A client predicts with its own model's last layer. The global model is only where they start, and never learns.

    Args:
        pull: The paper's λ, the weight of the mean squared distance from the prototype.
    """

    def __init__(self, pull: float = 1.0) -> None:
        if not pull >= 0:
            raise ValueError("FedProto needs a pull of 0 or more.")
        self.pull = pull

    def init(self, weights: Weights) -> Weights:
        outputs, width = [array for array in weights.values() if array.ndim == 2][-1].shape
        classes = max(2, outputs)
        return {"prototypes": np.zeros((classes, width), np.float32), "known": np.zeros(classes, np.float32)}

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        return Payload(weights, extra=state)

    def blank(self, weights: Weights) -> Payload:
        return Payload({}, extra=dict(zip(("sums", "shares"), self.init(weights).values(), strict=True)))

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        counts = client.class_counts(payload.weights)
        own = client.train(state or payload.weights, loss=self.loss, given=payload.extra).weights
        sums = np.zeros(payload.extra["prototypes"].shape)
        np.add.at(sums, client.labels().astype(int), client.embeddings(own))
        # The server takes the mean by rows, so these come to sums over all rows, divided alike.
        extra = {"sums": (sums / client.rows).astype(np.float32), "shares": (counts / client.rows).astype(np.float32)}
        return Update({}, client.rows, extra=extra), own

    def loss(self, batch: Batch) -> Any:
        distances = (batch.embeddings - batch.given["prototypes"][batch.labels]).square().mean(1)
        return batch.loss + self.pull * batch.given["known"][batch.labels] * distances

    def server_step(self, round: Round, total: Total) -> Step:
        sums, shares = total.extra["sums"], total.extra["shares"]
        prototypes, seen = round.state["prototypes"].copy(), shares > 0
        prototypes[seen] = sums[seen] / shares[seen, None]
        return Step(round.weights, {"prototypes": prototypes, "known": np.maximum(round.state["known"], seen)})

    def client_model(self, weights: Weights, state: Weights, client: Learner) -> Weights:
        return state or client.train(weights).weights  # a client that was never asked would have learnt nothing
