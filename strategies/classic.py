"""Our rules as strategies of Flower's classic API. Sampling and configuration are Flower's own."""

from functools import partial
from typing import Any

from flwr.common import Code, EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg as FlowerFedAvg

from .common import RuleHolder, sound_evaluation
from .optimizers import ServerOptimizer
from .records import decode
from .rules import Average, Best, Rule, ScoreFn
from .updates import BadReplyError, Update, Updates, Weights, client_order

__all__ = ["BestLocal", "FedAvg", "RuleStrategy"]


def _to_weights(parameters: Parameters) -> Weights:
    return {str(index): decode(tensor) for index, tensor in enumerate(parameters.tensors)}


def _to_update(client: str, result: FitRes) -> Update:
    if result.status.code != Code.OK:
        raise BadReplyError(f"it reported an error: {result.status.message}")
    return Update(client, _to_weights(result.parameters), result.num_examples, result.metrics)


def _in_client_order(results: list[tuple[ClientProxy, Any]]) -> list[tuple[ClientProxy, Any]]:
    return sorted(results, key=lambda result: client_order(result[0].cid))


class RuleStrategy(RuleHolder, FlowerFedAvg):
    """Runs any `Rule`. With fewer sound replies than `min_updates`, a round leaves the model as it was.

    Other arguments are those of Flower's `FedAvg`. The round timeout is `ServerConfig.round_timeout`.
    """

    def __init__(self, rule: Rule, *, min_updates: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hold(rule, min_updates)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(min_updates={self.min_updates})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.current = _to_weights(parameters)
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        results = _in_client_order(results)
        replies = ((proxy.cid, partial(_to_update, proxy.cid, result)) for proxy, result in results)
        needed = self.min_updates if self.accept_failures else max(self.min_updates, len(results) + len(failures))
        updates = Updates(replies, self.current, needed)
        for index, failure in enumerate(failures):
            if isinstance(failure, BaseException):  # Flower does not say whose exception it is
                updates.reject(f"unknown-{index}", f"it reported an error: {failure!r}")
            else:
                updates.reject(failure[0].cid, f"it reported an error: {failure[1].status.message}")
        report = self.apply(server_round, updates)
        sound = [(result.num_examples, result.metrics) for proxy, result in results if proxy.cid in updates.accepted]
        metrics = dict(self.fit_metrics_aggregation_fn(sound)) if self.fit_metrics_aggregation_fn and sound else {}
        metrics |= {"accepted": len(updates.accepted), "rejected": len(report.rejected)}
        if report.winners:
            metrics |= {
                "winner": report.winners[0],
                **{f"score/{cid}": score[0] for cid, score in report.scores.items()},
            }
        return None if report.weights is None else ndarrays_to_parameters(list(report.weights.values())), metrics

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        sound = [
            (proxy, result)
            for proxy, result in _in_client_order(results)
            if sound_evaluation(proxy.cid, result.num_examples, {**result.metrics, "loss": float(result.loss)})
        ]
        return super().aggregate_evaluate(server_round, sound, failures)


class FedAvg(RuleStrategy):
    """`flwr_iot.strategies.FedAvg`, for the classic API."""

    def __init__(self, *, server_optimizer: ServerOptimizer | None = None, **kwargs: Any) -> None:
        super().__init__(Average(server_optimizer), **kwargs)


class BestLocal(RuleStrategy):
    """`flwr_iot.strategies.BestLocal`, for the classic API."""

    def __init__(self, score_fn: ScoreFn, *, top_k: int = 1, **kwargs: Any) -> None:
        super().__init__(Best(score_fn, top_k), **kwargs)
