"""Detectors without labels that need one round: each client sends the second moments of its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.blurring import row_weights, without_spikes
from ..datasets.wild import FEWEST_ROWS, wild_cells
from ..strategies import Algorithm, Learner, Payload, Round, Step, Total, Update
from ..strategies.updates import Weights
from .blas import one_thread

Matrix = NDArray[Any]

_FLOOR = 1e-3  # of a variance, so that a reading which never varied does not alarm at its last digit
_DRIFT_ROOM, _LEAP_ROOM = 7.0, 1.25
_MIDDLE_SHARE = 0.2  # a short mean shows a brief fault, and a longer one a small fault that lasts
_RARE_LEAP = 1 / 3  # that of an input which is now and then 1, such as the mark of a missing reading
_FEWEST_FOR_TAILS = 50
_SINGLE_ROW_WEIGHT = 0.2
_LOOSENESS = 0.2  # the share of its variance by which each reading may stray from what the others imply


@dataclass(frozen=True)
class Shape:
    """A row's inputs: `encoded` ones, and with history a running mean at each of `rates` for each of `readings`."""

    encoded: int
    readings: tuple[int, ...] = ()
    """Where the readings that have a history stand among the encoded inputs."""
    rates: tuple[float, ...] = ()
    gain: float = 1.0
    """The first mean is an input as it is, and each later one as `gain` times its distance from the one before."""

    @property
    def outputs(self) -> int:
        return self.encoded + len(self.readings)

    @property
    def used(self) -> int:
        return self.encoded + len(self.rates) * len(self.readings)


class Covariance(Algorithm):
    """The Mahalanobis distance of a row from the normal ones; with history, mainly that of its latest few rows.

    The slower a combination of readings moved in training, the further it is allowed to drift. An input that leaps now
    and then, as a switch or a count does, is measured by its leaps and not by its variance.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def blank(self, weights: Weights) -> Payload:
        used = self.shape.used
        return Payload({}, extra={"moments": np.zeros((1 + used, 1 + used)), "leaps": np.zeros(used)})

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        if client.rows < FEWEST_ROWS:  # their moments would give a reading away
            return Update({}, client.rows, extra=self.blank({}).extra), state
        return Update({}, client.rows, extra=self.statistics(client.inputs())), state

    def statistics(self, inputs: Matrix) -> Weights:
        """Return the moments and the leaps of a client's encoded rows."""
        shape, inputs = self.shape, inputs[:, : self.shape.used].astype(np.float64)
        inputs = inputs[~wild_cells(inputs[:, : shape.encoded]).any(axis=1)]
        flat = without_spikes(inputs)
        rare = (flat != inputs).any(axis=0)
        # The running means of a spike tell as much as the spike does.
        rare[shape.encoded :] |= np.tile(rare[list(shape.readings)], len(shape.rates))
        inputs = np.where(rare, np.median(flat, axis=0), inputs) if rare.any() else inputs
        weights = row_weights(len(inputs), inputs[0], inputs[-1])
        rows = np.column_stack([np.ones(len(inputs)), inputs]) * np.sqrt(weights)[:, None]
        with one_thread():
            return {"moments": rows.T @ rows / len(rows), "leaps": _leaps(inputs, weights) + _RARE_LEAP * rare}

    def server_step(self, round: Round, total: Total) -> Step:
        return Step(self.fitted(total.extra, round.weights))

    def fitted(self, statistics: Weights, like: Weights) -> Weights:
        """Return the detector's weights, from the mean of the clients' statistics."""
        moments, shape = statistics["moments"], self.shape
        sent = max(moments[0, 0], 1e-12)
        moments, leaps = (moments + moments.T) / 2 / sent, _LEAP_ROOM * np.maximum(statistics["leaps"], 0) / sent
        mean = moments[0, 1:]
        with one_thread():
            covariance = _spectral(moments[1:, 1:] - np.outer(mean, mean), 1, floor=0)
            # Each of these picks some inputs out of all: the row's own, and then each running mean's.
            own, *means = np.split(
                np.eye(shape.used), shape.encoded + len(shape.readings) * np.arange(len(shape.rates))
            )
            for slower in range(1, len(means)):
                means[slower] = means[slower - 1] - means[slower] / shape.gain
            errors = own - _regression(covariance, own, np.vstack([own[:0], *means[::2]]))
            layers = [_spectral(errors @ covariance @ errors.T + np.diag(own @ leaps), -0.5) @ errors]
            if means:
                lasting, spread = self.lasting(covariance, errors[list(shape.readings)], own, means)
                spread = spread + np.diag(means[0] @ leaps)
                layers = [_SINGLE_ROW_WEIGHT**0.5 * layers[0], _spectral(spread, -0.5) @ lasting]
        matrix, (weights_key, bias_key) = np.vstack(layers), like
        padded = np.pad(matrix, ((0, 0), (0, like[weights_key].shape[1] - shape.used)))
        return {weights_key: padded.astype(np.float32), bias_key: (-matrix @ mean).astype(np.float32)}

    def lasting(self, covariance: Matrix, errors: Matrix, own: Matrix, means: list[Matrix]) -> tuple[Matrix, Matrix]:
        """Return the combinations of inputs that show a lasting change, and the covariance to measure them by."""
        readings, (short, middle, long), rate = own[list(self.shape.readings)], means, self.shape.rates[0]
        latest = short + rate * (readings - short)  # the shortest mean, once it has taken the row in
        latest = latest + _MIDDLE_SHARE * (middle - latest)
        slow, quick, spread = (each @ covariance @ each.T for each in (long, readings - long, latest))
        drift = slow @ _spectral(quick, -1) @ slow
        return latest, spread + _LOOSENESS * np.diag(np.diag(spread)) + _DRIFT_ROOM * drift


class ForecastErrors(Covariance):
    """The distance of the recent mean of a linear forecaster's errors. It follows a drift, and so forgets a shift."""

    def lasting(self, covariance: Matrix, errors: Matrix, own: Matrix, means: list[Matrix]) -> tuple[Matrix, Matrix]:
        # A running mean of a running mean is a mixture of the two, so the errors' mean needs no history of its own.
        rates, mean_error = self.shape.rates, means[1]
        for mean, rate in zip(means[::2], rates[::2], strict=True):
            twice = mean if rate == rates[1] else (rates[1] * mean - rate * means[1]) / (rates[1] - rate)
            mean_error = mean_error + errors @ mean.T @ twice
        return mean_error, mean_error @ covariance @ mean_error.T


def _leaps(inputs: Matrix, weights: Matrix) -> Matrix:
    """Return how much wider than its variance each input's tails are, by its fourth moment. A bell curve's are not."""
    if len(inputs) < _FEWEST_FOR_TAILS:
        return np.zeros(inputs.shape[1])
    ordered = np.sort(inputs, axis=0)
    held = np.clip(inputs, ordered[FEWEST_ROWS - 1], ordered[-FEWEST_ROWS])  # so that no one row decides
    squares = np.square(held - held.mean(axis=0))
    variances, fourths = (np.average(each, axis=0, weights=weights) for each in (squares, np.square(squares)))
    return np.asarray(np.maximum(fourths / (3 * variances + 1e-12) - variances, 0))


def _spectral(covariance: Matrix, power: float, floor: float = _FLOOR) -> Matrix:
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes * (np.maximum(variances, 0) + floor) ** power @ axes.T)


def _regression(covariance: Matrix, wanted: Matrix, known: Matrix) -> Matrix:
    """Return the best linear guess at the `wanted` inputs from the `known` ones."""
    return np.asarray(wanted @ covariance @ known.T @ _spectral(known @ covariance @ known.T, -1) @ known)


DETECTORS: dict[str, type[Covariance]] = {"covariance": Covariance, "forecast": ForecastErrors}
