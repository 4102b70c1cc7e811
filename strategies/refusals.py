"""Says which parts of the contract cannot go together, or cannot run outside a simulation, and why."""

from .algorithm import Algorithm, has_wrapper, innermost, overrides
from .bounding import Bounded
from .compression import Compressed


def check_parts(algorithm: Algorithm) -> None:
    """Raise `ValueError` for an algorithm whose parts and wrappers would spoil one another's work."""
    private, tiered = algorithm.chance is not None, algorithm.edge_tier is not None
    bounded, compressed = has_wrapper(algorithm, Bounded), has_wrapper(algorithm, Compressed)
    chooses, sends = overrides(algorithm, "choose_clients"), overrides(algorithm, "client_payload")
    clashes = {
        "cannot be made private: the budget assumes that clients take part at random, and this method chooses them":
            private and chooses,
        "cannot be made private: a payload for each client would reveal what the server knows of that client":
            private and sends,
        "cannot be made private: the budget assumes that clients take part at random, and a buffer favours fast ones":
            private and algorithm.async_buffer,
        "cannot be made private: its edges would see their clients' updates without noise": private and tiered,
        "cannot be made private: the budget covers one global model, and its clients do not train one":
            private and not algorithm.one_model,
        "cannot go with bounding: the server sees only its edges' means": bounded and tiered,
        "cannot go with compression, which needs every client to start from the same global model":
            compressed and sends,
        "cannot have both edges and a buffer: an edge waits for all of its clients": tiered and algorithm.async_buffer,
        "cannot have both edges and several models: an edge takes one mean": tiered and not algorithm.one_model,
    }  # fmt: skip
    for reason, applies in clashes.items():
        if applies:
            raise ValueError(f"{type(innermost(algorithm)).__name__} {reason}.")


def check_without_a_clock(algorithm: Algorithm) -> None:
    """Raise `ValueError` for an algorithm that neither a deployment nor a Flower app can run."""
    needs = {
        "it is asynchronous, and Flower's rounds wait for all their replies": algorithm.async_buffer,
        "it needs edge servers, and Flower's nodes talk to one server": algorithm.edge_tier,
        "it needs each device's time on the simulated clock": algorithm.needs_clock,
    }
    for reason, applies in needs.items():
        if applies:
            raise ValueError(f"{type(innermost(algorithm)).__name__} runs only in a simulation by flwr-iot: {reason}.")
