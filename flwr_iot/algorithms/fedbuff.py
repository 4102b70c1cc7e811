"""FedBuff (Nguyen et al., 2022): asynchronous steps, each from a buffer of the updates that arrive first."""

from ..strategies import Algorithm


class FedBuff(Algorithm):
    """Updates the model asynchronously. An update is weighted by its rows, and scaled down if it is stale.

    Args:
        buffer: The paper's K: how many updates the server waits for. It steps sooner if no more are on their way.
        decay: An update that has missed s server steps is divided by `(1 + s) ** decay`.
    """

    def __init__(self, buffer: int = 10, decay: float = 0.5) -> None:
        if not (isinstance(buffer, int) and buffer >= 1 and decay >= 0):
            raise ValueError("FedBuff needs a buffer of 1 or more whole updates, and a decay of 0 or more.")
        self.async_buffer, self.decay = buffer, decay

    def staleness_factor(self, staleness: int) -> float:
        return float((1 + staleness) ** -self.decay)
