"""MOON (Li, He and Song, 2021), with the model's own embeddings and no projection head."""

from typing import TYPE_CHECKING, Any

from ..strategies import Algorithm, Learner, Payload, Update, Weights

if TYPE_CHECKING:
    from ..clients import Batch


class Moon(Algorithm):
    """Pulls each row's embedding towards the global model's, and away from that of the client's previous model.

    Args:
        mu: The weight of that contrastive loss beside the task's.
        temperature: The paper's τ, which divides the cosine similarities.
    """

    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        if not (mu >= 0 and temperature > 0):
            raise ValueError("MOON needs a mu of 0 or more, and a temperature above 0.")
        self.mu, self.temperature = mu, temperature

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        # In a client's first round the two are one model, so the contrastive loss has no gradient.
        models = {"global": payload.weights, "previous": state or payload.weights}
        trained = client.train(payload.weights, loss=self.loss, models=models).weights
        return Update(trained, client.rows), trained

    def loss(self, batch: "Batch") -> Any:
        from torch.nn.functional import cosine_similarity, softplus

        towards, away = (
            cosine_similarity(batch.embeddings, batch.models[name].embeddings) / self.temperature
            for name in ("global", "previous")
        )
        return batch.loss + self.mu * softplus(away - towards)
