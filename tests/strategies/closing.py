"""Takes the server's step on updates that a test has taken in by hand."""

from flwr_iot.strategies.server_half import ServerHalf


def closed(algorithm, intake, round):
    half = ServerHalf(algorithm)
    half.state = round.state
    return half.close(half.open(round.number, round.weights), intake, round.clients, round.rng, 1)
