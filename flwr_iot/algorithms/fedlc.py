"""FedLC (Zhang et al., 2022): logits calibrated by each client's own counts of the classes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..strategies import Algorithm, Learner, Payload, Update, Weights

if TYPE_CHECKING:
    from ..clients import Batch

_COUNT_OF_A_MISSING_CLASS = 1e-8


class FedLC(Algorithm):
    """Keeps a client from unlearning the classes that it has few rows of.

    In training, each class's logit is lowered by `tau / count ** 0.25`, where `count` is the client's rows of that
    class. Use it in place of rebalancing.
    """

    def __init__(self, tau: float = 1.0) -> None:
        if not tau >= 0:
            raise ValueError("FedLC needs a tau of 0 or more.")
        self.tau = tau

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        counts = np.maximum(client.class_counts(payload.weights), _COUNT_OF_A_MISSING_CLASS)
        local = client.train(payload.weights, loss=self.loss, given={"margins": self.tau * counts**-0.25})
        return Update(local.weights, client.rows), state

    def loss(self, batch: "Batch") -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(batch.logits - batch.given["margins"], batch.labels, reduction="none")
