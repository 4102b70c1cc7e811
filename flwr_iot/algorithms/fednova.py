"""FedNova (Wang et al., 2020), for a local optimiser whose steps count equally."""

from ..strategies import Algorithm, Learner, Payload, Round, Step, Total, Update, Weights, trainable


class FedNova(Algorithm):
    """Divides each client's change by its number of steps, so that clients with more steps do not dominate."""

    needed_metrics = ("local_steps",)

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        local = client.train(payload.weights)
        one_step = _stretched(payload.weights, local.weights, 1 / local.steps)
        return Update(one_step, client.rows, {"local_steps": local.steps}), state

    def server_step(self, round: Round, total: Total) -> Step:
        steps = total.metrics["local_steps"]
        return Step(_stretched(round.weights, total.weights, steps), metrics={"effective_steps": steps})


def _stretched(start: Weights, end: Weights, factor: float) -> Weights:
    return end | {key: start[key] + factor * (end[key] - start[key]) for key in trainable(start)}
