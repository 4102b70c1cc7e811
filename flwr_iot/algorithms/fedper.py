"""FedPer (Arivazhagan et al., 2019): a shared body, and a personal head."""

from dataclasses import replace

from ..strategies import Learner, Payload, Update, Weights, Wrapper
from .finetune import body, tuned


class FedPer(Wrapper):
    """Each client keeps its own last layer and shares the others. At the end, it tunes that layer once more.

    The global model's last layer follows the mean of the clients' changes. Only a new device uses it.
    """

    needs_one_model = True

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        (head, inner), shared = self.apart(state), payload.weights
        update, inner = self.inner.client_step(replace(payload, weights=shared | head), inner, client)
        moved = {key: update.weights[key] for key in shared.keys() - body(shared)}
        sent = update.weights | {key: shared[key] + (moved[key] - head[key]) for key in head}
        return replace(update, weights=sent), self.together(dict(sorted(moved.items())), inner)

    def current_model(self, weights: Weights, state: Weights, client: Learner) -> Weights:
        return weights | self.apart(state)[0]

    def client_model(self, weights: Weights, state: Weights, client: Learner) -> Weights | None:
        return tuned(client, weights | self.apart(state)[0], body(weights))[0]
