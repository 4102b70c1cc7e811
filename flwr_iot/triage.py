"""Reports each kind of failure once, and stops a run that is hopeless."""

from .attendance import REJECTED, TOOK_PART, Attendance
from .errors import LOG, RunFailedError
from .progress import Progress
from .strategies.rules import RoundReport

_MOST_HOPELESS_ROUNDS = 5
_MOST_REPORTED_CAUSES = 20


class Triage:
    def __init__(self, nodes: int, min_updates: int) -> None:
        self.nodes, self.min_updates = nodes, min_updates
        self._reported: set[str] = set()

    def review(self, report: RoundReport, attendance: Attendance, progress: Progress) -> None:
        number = attendance.server_round
        for client, cause in report.rejected.items():
            visit = attendance.visits[int(client)]
            visit.status, visit.cause = REJECTED, cause.strip().splitlines()[-1]
            # The same traceback may end in a message that differs from client to client.
            kind = cause.strip().rpartition("\n")[0] or cause
            if kind not in self._reported and len(self._reported) < _MOST_REPORTED_CAUSES:
                self._reported.add(kind)
                LOG.warning("Round %s left out client %s: %s", number, client, cause.strip())
        sound = attendance.count(TOOK_PART)
        progress.hopeless_rounds = progress.hopeless_rounds + 1 if report.rejected and not sound else 0
        if len(report.rejected) == self.nodes or progress.hopeless_rounds >= _MOST_HOPELESS_ROUNDS:
            cause = attendance.visits[int(next(iter(report.rejected)))].cause
            advice = " Training diverged: lower --lr." if "holds NaN" in cause or "score is (nan" in cause else ""
            raise RunFailedError(f"No client succeeded in round {number}: {cause.rstrip('.')}.{advice}")
        if report.weights is None and not progress.unchanged_rounds:
            message = "Round %s left the model as it was, with %s updates of the %s needed. rounds.csv marks all such."
            LOG.warning(message, number, sound, self.min_updates)
