"""Ditto (Li et al., 2021): beside the global model, each client trains one of its own that is pulled towards it."""

import numpy as np

from ..strategies import Algorithm, Learner, Payload, Update, Wrapper
from ..strategies.updates import Weights, split_off


class Ditto(Wrapper):
    """Each client also trains a personal model, which is pulled towards the global one (Li et al., 2021).

    A client ends with the version of that model that did best on its own validation rows.

    Args:
        pull: The paper's λ. With 0, a client trains alone. More keeps its model nearer the global one.
    """

    needs_one_model = True

    def __init__(self, inner: Algorithm, pull: float = 0.1) -> None:
        super().__init__(inner)
        if not pull >= 0:
            raise ValueError("Ditto needs a pull of 0 or more.")
        self.pull = pull

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        own, inner = self.apart(state)
        update, inner = self.inner.client_step(payload, inner, client)
        start = split_off(own, "latest:")[0] or payload.weights
        personal = client.train(start, pull=self.pull, anchor=payload.weights).weights
        own |= {f"latest:{key}": array for key, array in personal.items()}
        losses = client.validation_losses(personal)
        if (loss := losses.mean() if len(losses) else 0.0) <= own.get("loss", np.inf):
            own |= {"loss": np.asarray(loss)} | {f"best:{key}": array for key, array in personal.items()}
        return update, self.together(own, inner)

    def client_model(self, weights: Weights, state: Weights, client: Learner) -> Weights | None:
        best = split_off(self.apart(state)[0], "best:")[0]
        return {key: best[key] for key in weights} if best else None
