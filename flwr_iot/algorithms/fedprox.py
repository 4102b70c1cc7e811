"""FedProx (Li et al., 2020)."""

from ..strategies import Algorithm, Learner, Payload, Update, Weights


class FedProx(Algorithm):
    """Adds `proximal_mu / 2` times the squared distance from the global model to each client's loss."""

    def __init__(self, proximal_mu: float = 0.1) -> None:
        if not proximal_mu >= 0:
            raise ValueError("FedProx needs a proximal_mu of 0 or more.")
        self.proximal_mu = proximal_mu

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        return Update(client.train(payload.weights, pull=self.proximal_mu).weights, client.rows), state
