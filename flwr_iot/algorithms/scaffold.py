"""SCAFFOLD (Karimireddy et al., 2020), with the control variates of its option II."""

import numpy as np

from ..strategies import Algorithm, Learner, Payload, Round, Step, Total, Update, Weights, trainable


class Scaffold(Algorithm):
    """Corrects each local gradient by the global control variate minus the client's own. Clients count equally.

    A client's next variate is its mean gradient. Under plain SGD that equals the paper's formula, and unlike that
    formula it stays correct under other local optimisers.

    Args:
        exact: The server adds up the changes to the clients' variates, as in the paper. Any error in that sum stays for
            good, so set this to False if updates are bounded, compressed or given noise. The server then keeps a
            running mean of the variates. `--strategy scaffold` chooses for you.
    """

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact

    def init(self, weights: Weights) -> Weights:
        return {key: np.zeros(weights[key].shape, weights[key].dtype) for key in trainable(weights)}

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        return Payload(weights, extra=state)

    def blank(self, weights: Weights) -> Payload:
        return Payload(weights, extra=self.init(weights))

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        fleet, own = payload.extra, state or self.init(payload.weights)
        local = client.train(payload.weights, correction={key: fleet[key] - own[key] for key in fleet})
        before = own if self.exact else fleet
        change = {key: local.mean_gradient[key] - before[key] for key in fleet}
        return Update(local.weights, rows=1, extra=change), local.mean_gradient

    def server_step(self, round: Round, total: Total) -> Step:
        share = total.count / round.clients
        return Step(total.weights, {key: variate + share * total.extra[key] for key, variate in round.state.items()})
