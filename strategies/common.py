"""What our strategies have in common, whichever of Flower's APIs they serve."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .rules import RoundReport, Rule, run_rule
from .updates import LOG, BadReplyError, ClientId, Updates, Weights, checked_count


class RuleHolder:
    def hold(self, rule: Rule, min_updates: int) -> None:
        self.rule, self.min_updates = rule, min_updates
        self.current: Weights | None = None
        self.report = RoundReport()
        """The latest round's winners, scores and rejected replies."""

    def apply(self, server_round: int, updates: Updates) -> RoundReport:
        self.report = run_rule(self.rule, updates, server_round)
        return self.report

    def state_dict(self) -> Weights:
        return dict(self.rule.state)

    def load_state_dict(self, state: Weights) -> None:
        self.rule.state = dict(state)


def sound_evaluation(client: ClientId, rows: Any, metrics: Mapping[str, Any]) -> bool:
    try:
        checked_count(rows)
        for name, value in metrics.items():
            if isinstance(value, float | list) and not all(map(math.isfinite, np.ravel(value))):
                raise BadReplyError(f"its {name!r} is NaN or infinite")
    except BadReplyError as error:
        LOG.warning("Left out the evaluation of client %s: %s", client, error)
        return False
    return True
