"""Our algorithms as strategies of Flower's current API. Sampling and messages are Flower's own."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Result

from .algorithm import Algorithm, ScoreFn
from .client_state import USED_ROUND
from .common import AlgorithmHolder, valid_evaluation
from .optimizers import ServerOptimizer, stepped
from .records import in_client_order, only_record, to_record, to_update, to_weights
from .rules import Best, Rule, Ruled
from .updates import LOG, BadReplyError, ClientId


class AlgorithmStrategy(AlgorithmHolder, FlowerFedAvg):
    """Runs the server's side of an `Algorithm` as a Flower strategy. It also takes the arguments of `FedAvg`.

    Args:
        min_updates: A round with fewer valid replies than this leaves the model unchanged.
        round_timeout: How many seconds to wait for a round's replies. It overrides the `timeout` of `start`.
    """

    def __init__(
        self, algorithm: Algorithm, *args: Any, min_updates: int = 1, round_timeout: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.hold(algorithm, min_updates, self.fraction_train)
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
        messages = self.sampled(list(super().configure_train(server_round, arrays, config, grid)))
        self.clients = len(list(grid.get_node_ids()))  # Flower has waited for them by now
        self._asked = {message.metadata.dst_node_id for message in messages}
        call = self.half.addressed(self.open(server_round, self.current), sorted(self._asked))
        broadcast = to_record(call.payload.arrays)
        for message in messages:
            node = message.metadata.dst_node_id
            sent = to_record(call.own_payloads[node].arrays) if call.own_payloads else broadcast
            message.content = RecordDict({**message.content, self.arrayrecord_key: sent})
            if self.half.clients_have_state:
                message.content[self.configrecord_key] = ConfigRecord(
                    {**config, USED_ROUND: self.half.used.get(node, 0)}
                )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = in_client_order(replies)
        nodes = [reply.metadata.src_node_id for reply in replies]
        silent: dict[ClientId, str] = dict.fromkeys(sorted(self._asked - set(nodes)), "it did not reply in time")
        decoders = zip(nodes, (partial(to_update, reply, self.weighted_by_key) for reply in replies), strict=True)
        accepted, own = self.conclude(server_round, decoders, silent, self.min_updates)
        valid = [reply.content for reply in replies if reply.has_content() and reply.metadata.src_node_id in accepted]
        valid = valid if self.shows_clients_metrics else []
        report, metrics = self.report, self._pooled(self.train_metrics_aggr_fn, valid) or MetricRecord()
        metrics.update(own)
        if report.winners:
            metrics["winner"] = int(report.winners[0])
            metrics["scored-clients"] = list(map(int, report.scores))
            metrics["scores"] = [score[0] for score in report.scores.values()]
        return None if report.weights is None else to_record(report.weights), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        valid = []
        for reply in in_client_order(replies):
            try:
                metrics = only_record(reply, "metric")
            except BadReplyError as error:
                LOG.warning("Left out the evaluation of client %s: %s", reply.metadata.src_node_id, error)
                continue
            if valid_evaluation(reply.metadata.src_node_id, metrics.get(self.weighted_by_key), metrics):
                valid.append(reply.content)
        return self._pooled(self.evaluate_metrics_aggr_fn, valid)

    def _pooled(self, aggregate: Any, contents: list[RecordDict]) -> MetricRecord | None:
        try:
            return aggregate(contents, self.weighted_by_key) if contents else None
        except (TypeError, ValueError) as error:  # one client's odd metric must not cost everyone's training
            LOG.warning("The clients' metrics could not be aggregated: %s", error)
            return None


class RuleStrategy(AlgorithmStrategy):
    """A Flower strategy that lets `rule.combine(updates)` make the next model. `rule.state` holds its arrays."""

    def __init__(self, rule: Rule, *args: Any, **kwargs: Any) -> None:
        super().__init__(Ruled(rule), *args, **kwargs)


class FedAvg(AlgorithmStrategy):
    """A Flower strategy that averages the local models by their rows, with an optional server optimiser."""

    def __init__(self, *args: Any, server_optimizer: ServerOptimizer | None = None, **kwargs: Any) -> None:
        super().__init__(stepped(Algorithm(), server_optimizer), *args, **kwargs)


class BestLocal(AlgorithmStrategy):
    """A Flower strategy that keeps the local model that `score_fn` rates highest, or the mean of the `top_k` best.

    `score_fn` takes a list of NumPy arrays, and returns a float, or a tuple whose later entries break ties. Among
    equal scores, the lowest client id wins. A model is left out if `score_fn` raises an exception or returns NaN.
    """

    def __init__(
        self, score_fn: ScoreFn, *, top_k: int = 1, server_optimizer: ServerOptimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(stepped(Best(score_fn, top_k), server_optimizer), **kwargs)
