"""Our rules as strategies of Flower's current API. Sampling and messages are Flower's own."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Result

from .common import RuleHolder, sound_evaluation
from .optimizers import ServerOptimizer
from .records import in_client_order, only_record, screen, to_record, to_weights
from .rules import Average, Best, Rule, ScoreFn
from .updates import LOG, BadReplyError


class RuleStrategy(RuleHolder, FlowerFedAvg):
    """Runs any `Rule`. Other arguments are those of Flower's `FedAvg`.

    Args:
        min_updates: With fewer sound replies, a round leaves the model as it was.
        round_timeout: Seconds that `start` waits for a round's replies, in place of its `timeout`.
    """

    def __init__(
        self, rule: Rule, *args: Any, min_updates: int = 1, round_timeout: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.hold(rule, min_updates)
        self.round_timeout = round_timeout
        self._asked: set[int] = set()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        result = super().start(grid, initial_arrays, num_rounds, self.round_timeout or timeout, *args, **kwargs)
        result.arrays = result.arrays or initial_arrays  # Flower returns no model if no round changed it
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.current = to_weights(arrays)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = {message.metadata.dst_node_id for message in messages}
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = in_client_order(replies)
        updates = screen(replies, self.current, self.weighted_by_key, self.min_updates)
        for node in sorted(self._asked - {reply.metadata.src_node_id for reply in replies}):
            updates.reject(node, "it did not reply in time")
        report = self.apply(server_round, updates)
        sound = [
            reply.content for reply in replies if reply.has_content() and reply.metadata.src_node_id in updates.accepted
        ]
        metrics = self._pooled(self.train_metrics_aggr_fn, sound) or MetricRecord()
        metrics["accepted"], metrics["rejected"] = len(updates.accepted), len(report.rejected)
        if report.winners:
            metrics["winner"] = int(report.winners[0])
            metrics["scored-clients"] = list(map(int, report.scores))
            metrics["scores"] = [score[0] for score in report.scores.values()]
        return None if report.weights is None else to_record(report.weights), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        sound = []
        for reply in in_client_order(replies):
            try:
                metrics = only_record(reply, "metric")
            except BadReplyError as error:
                LOG.warning("Left out the evaluation of client %s: %s", reply.metadata.src_node_id, error)
                continue
            if sound_evaluation(reply.metadata.src_node_id, metrics.get(self.weighted_by_key), metrics):
                sound.append(reply.content)
        return self._pooled(self.evaluate_metrics_aggr_fn, sound)

    def _pooled(self, aggregate: Any, contents: list[RecordDict]) -> MetricRecord | None:
        try:
            return aggregate(contents, self.weighted_by_key) if contents else None
        except (TypeError, ValueError) as error:  # one client's odd metric must not cost everyone's training
            LOG.warning("The clients' metrics could not be aggregated: %s", error)
            return None


class FedAvg(RuleStrategy):
    """The mean of the local models by rows, optionally followed by `Momentum`, `Adam` or `Yogi`."""

    def __init__(self, *args: Any, server_optimizer: ServerOptimizer | None = None, **kwargs: Any) -> None:
        super().__init__(Average(server_optimizer), *args, **kwargs)


class BestLocal(RuleStrategy):
    """Sends everyone the local model that `score_fn` rates highest, or the mean of the `top_k` highest.

    `score_fn` takes a list of NumPy arrays, and returns a float or a tuple of floats that break ties. After that,
    the lowest client id wins. A model for which it raises or returns NaN is left out.
    """

    def __init__(self, score_fn: ScoreFn, *, top_k: int = 1, **kwargs: Any) -> None:
        super().__init__(Best(score_fn, top_k), **kwargs)
