"""Reports each kind of failure once, and stops a run that is hopeless."""

from ..device.faults import TOOK_PART
from ..errors import LOG, RunFailedError
from .participation import Participation, last_line
from .state import ServerState

_MOST_HOPELESS_ROUNDS = 5
_MOST_REPORTED_CAUSES = 20


class Watchdog:
    def __init__(self, clients: int, min_updates: int) -> None:
        self.clients, self.min_updates = clients, min_updates
        self._reported: set[str] = set()

    def review(self, number: int, participation: Participation, updated: bool, state: ServerState) -> None:
        causes, valid = participation.causes, participation.counts[TOOK_PART]
        for client, cause in causes.items():
            # The same traceback may end in a message that differs from client to client.
            kind = cause.strip().rpartition("\n")[0] or cause
            if kind not in self._reported and len(self._reported) < _MOST_REPORTED_CAUSES:
                self._reported.add(kind)
                LOG.warning("Round %s left out client %s: %s", number, client, cause.strip())
        state.hopeless_rounds = state.hopeless_rounds + 1 if causes and not valid else 0
        if len(causes) == self.clients or state.hopeless_rounds >= _MOST_HOPELESS_ROUNDS:
            cause = last_line(next(iter(causes.values())))
            advice = " Training diverged: lower --lr." if "NaN or inf" in cause or "score is (nan" in cause else ""
            raise RunFailedError(f"No client succeeded in round {number}: {cause.rstrip('.')}.{advice}")
        if not updated and not state.unchanged_rounds:
            why = (
                f"{valid} updates of the {self.min_updates} needed"
                if valid < self.min_updates
                else "none from its strategy"
            )
            LOG.warning("Round %s left the model as it was, with %s. rounds.csv marks all such.", number, why)
