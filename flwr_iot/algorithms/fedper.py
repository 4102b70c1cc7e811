"""FedPer (Arivazhagan et al., 2019): a shared body, and a personal head."""

from dataclasses import replace

from ..strategies import Learner, Payload, Update, Wrapper
from ..strategies.updates import Weights
from .finetune import body, tuned


class FedPer(Wrapper):
    """Each client trains with a last layer of its own, and fits it once more to the final body.

    The global model's last layer follows the mean of their changes. No client uses it, but a new device can.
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
