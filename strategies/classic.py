"""Our algorithms as strategies of Flower's classic API. Sampling and configuration are Flower's own."""

from functools import partial
from typing import Any

from flwr.common import Code, EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg as FlowerFedAvg

from .algorithm import Algorithm, ScoreFn, overrides
from .common import AlgorithmHolder, valid_evaluation
from .optimizers import ServerOptimizer, stepped
from .records import decode
from .rules import Best, Rule, Ruled
from .updates import BadReplyError, ClientId, Update, Weights, client_order

__all__ = ["AlgorithmStrategy", "BestLocal", "FedAvg", "RuleStrategy"]


def _to_weights(parameters: Parameters) -> Weights:
    return {str(index): decode(tensor) for index, tensor in enumerate(parameters.tensors)}


def _to_update(result: FitRes) -> Update:
    if result.status.code != Code.OK:
        raise BadReplyError(f"it reported an error: {result.status.message}")
    try:
        return Update(_to_weights(result.parameters), result.num_examples, result.metrics)
    except (ValueError, TypeError, EOFError) as error:
        raise BadReplyError(f"it is unreadable: {error}") from None


def _in_client_order(results: list[tuple[ClientProxy, Any]]) -> list[tuple[ClientProxy, Any]]:
    return sorted(results, key=lambda result: client_order(result[0].cid))


class AlgorithmStrategy(AlgorithmHolder, FlowerFedAvg):
    """Runs an `Algorithm` whose clients just train. With fewer valid replies than `min_updates`, the model stays.

    Other arguments are those of Flower's `FedAvg`. The round timeout is `ServerConfig.round_timeout`.
    """

    def __init__(self, algorithm: Algorithm, *, min_updates: int = 1, **kwargs: Any) -> None:
        if overrides(algorithm, "client_step"):
            raise ValueError("This algorithm has a client half, which works only with Flower's current API.")
        if overrides(algorithm, "client_payload"):
            raise ValueError("This algorithm has a payload for each client, which needs Flower's current API.")
        super().__init__(**kwargs)
        self.hold(algorithm, min_updates, self.fraction_fit)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(min_updates={self.min_updates})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.current, self.clients = _to_weights(parameters), client_manager.num_available()
        return self.sampled(super().configure_fit(server_round, parameters, client_manager))

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        results = _in_client_order(results)
        replies = ((proxy.cid, partial(_to_update, result)) for proxy, result in results)
        needed = self.min_updates if self.accept_failures else max(self.min_updates, len(results) + len(failures))
        failed: dict[ClientId, str] = {}
        for index, failure in enumerate(failures):
            if isinstance(failure, BaseException):  # Flower does not say whose exception it is
                failed[f"unknown-{index}"] = f"it reported an error: {failure!r}"
            else:
                failed[failure[0].cid] = f"it reported an error: {failure[1].status.message}"
        accepted, own = self.conclude(server_round, replies, failed, needed)
        valid = [(result.num_examples, result.metrics) for proxy, result in results if proxy.cid in accepted]
        pool = self.fit_metrics_aggregation_fn if self.shows_clients_metrics else None
        pooled = pool(valid) if pool and valid else {}
        report, metrics = self.report, dict(pooled) | own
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
        valid = [
            (proxy, result)
            for proxy, result in _in_client_order(results)
            if valid_evaluation(proxy.cid, result.num_examples, {**result.metrics, "loss": float(result.loss)})
        ]
        return super().aggregate_evaluate(server_round, valid, failures)


class RuleStrategy(AlgorithmStrategy):
    """`flwr_iot.strategies.RuleStrategy`, for the classic API."""

    def __init__(self, rule: Rule, **kwargs: Any) -> None:
        super().__init__(Ruled(rule), **kwargs)


class FedAvg(AlgorithmStrategy):
    """`flwr_iot.strategies.FedAvg`, for the classic API."""

    def __init__(self, *, server_optimizer: ServerOptimizer | None = None, **kwargs: Any) -> None:
        super().__init__(stepped(Algorithm(), server_optimizer), **kwargs)


class BestLocal(AlgorithmStrategy):
    """`flwr_iot.strategies.BestLocal`, for the classic API."""

    def __init__(
        self, score_fn: ScoreFn, *, top_k: int = 1, server_optimizer: ServerOptimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(stepped(Best(score_fn, top_k), server_optimizer), **kwargs)
