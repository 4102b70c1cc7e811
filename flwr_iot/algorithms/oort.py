"""Oort (Lai et al., 2021), its Algorithm 1: ask the clients that have most to teach, unless they are slow."""

from dataclasses import replace

import numpy as np

from ..strategies import Algorithm, Choice, Learner, Payload, Round, Start, Step, Total, Update, Weights

_FIRST_EXPLORATION, _EXPLORATION_KEPT, _LEAST_EXPLORATION = 0.9, 0.98, 0.2
_CLIP, _CUT_OFF = 0.95, 0.95  # a quantile of the utilities, and a share of the last one that would be chosen
_PACE_STEP = 0.05


class Oort(Algorithm):
    """Asks the clients with the highest loss, unless they are slow. It explores new clients at random.

    Give it a `--fraction` below 1, or it has no choice to make.

    Args:
        penalty: The paper's alpha. The utility of a client that takes t seconds, more than the preferred T, is
            multiplied by (T/t) to this power.
        pace: Sets T to this quantile of the clients' times.
        window: The paper's W. When W rounds have brought less utility than the W before, `pace` rises by 0.05.
    """

    needs_clock = True

    def __init__(self, penalty: float = 2.0, pace: float = 0.5, window: int = 20) -> None:
        if not (penalty >= 0 and 0 <= pace <= 1 and isinstance(window, int) and window >= 1):
            raise ValueError("Oort needs a penalty of 0 or more, a pace from 0 to 1, and a window of 1 or more.")
        self.penalty, self.pace, self.window = penalty, pace, window

    def init(self, weights: Start) -> Weights:
        known = {name: np.zeros(weights.clients) for name in ("utility", "seconds", "last")}
        return known | {"pace": np.asarray(self.pace), "gains": np.zeros(0)}

    def choose_clients(self, choice: Choice) -> list[int]:
        available = np.array(choice.available)
        was_asked = choice.state["last"][available] > 0
        known, new = available[was_asked], available[~was_asked]
        exploration = max(_FIRST_EXPLORATION * _EXPLORATION_KEPT ** (choice.number - 1), _LEAST_EXPLORATION)
        explored = min(len(new), max(round(exploration * choice.wanted), choice.wanted - len(known)))
        chosen: list[int] = choice.rng.choice(new, explored, replace=False).tolist()
        if exploited := choice.wanted - explored:
            worth = self.worth(choice.state, known, choice.number)
            odds = np.where(worth >= _CUT_OFF * np.sort(worth)[-exploited], worth, 0)
            chosen += choice.rng.choice(known, exploited, replace=False, p=odds / odds.sum()).tolist()
        return chosen

    def worth(self, state: Weights, known: np.ndarray, number: int) -> np.ndarray:
        utility, seconds = state["utility"][known], state["seconds"][known]
        worth = np.minimum(utility, np.quantile(utility, _CLIP)) + np.sqrt(0.1 * np.log(number) / state["last"][known])
        preferred = np.quantile(seconds, state["pace"])
        slow = seconds > preferred
        worth[slow] *= (preferred / seconds[slow]) ** self.penalty
        return np.asarray(np.maximum(worth, 1e-100))  # so that enough can always be drawn

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        losses = client.training_losses(payload.weights).astype(np.float64)
        update, state = super().client_step(payload, state, client)
        return replace(update, metrics={"utility": client.rows * np.sqrt(np.mean(losses**2))}), state

    def server_step(self, round: Round, total: Total) -> Step:
        state = {key: array.copy() for key, array in round.state.items()}
        for client, report in round.reports.items():
            if report.seconds:  # one that dropped out has told the server nothing
                state["seconds"][client], state["last"][client] = report.seconds, round.number
                state["utility"][client] = report.metrics.get("utility", state["utility"][client])
        gain = sum(report.metrics.get("utility", 0.0) for report in round.reports.values())
        gains = state["gains"] = np.append(state["gains"], gain)[-2 * self.window :]
        is_due = round.number % self.window == 0 and len(gains) == 2 * self.window
        if is_due and gains[: self.window].sum() > gains[self.window :].sum():
            state["pace"] = np.minimum(state["pace"] + _PACE_STEP, 1)
        return Step(total.weights, state, total.metrics | {"pace": float(state["pace"])})
