"""The keys of `summary.json`, part by part. `docs/results.md` says what each means."""

from typing import Any, NotRequired, TypedDict

from ..tasks.metrics import Metrics


class PlanSummary(TypedDict):
    format: int
    synthetic: bool
    synthetic_notice: str | None
    task: str | None
    target: str | None
    kind: str | None
    headline: str
    anomaly: NotRequired[str]
    split: str
    split_explanation: str
    features: list[str]
    left_out: dict[str, str]
    notes: list[str]
    inputs: int
    window: int
    seasons: list[str]
    own_scale: bool


class ClientsSummary(TypedDict):
    rows: dict[str, int]
    server_rows: int
    classes: NotRequired[dict[str, int]]
    client_names: list[str]
    client_rows: list[int]
    client_classes: NotRequired[list[list[int]]]
    client_targets: NotRequired[list[list[float | None]]]
    clients_without_rows: int
    rows_shared: int
    wild_statistics: dict[str, str]


class RoundsSummary(TypedDict):
    global_test: Metrics
    rounds: int
    final_round: int
    unchanged_rounds: int
    steps: int
    bytes: int
    bytes_down: int | None
    bytes_up: int | None
    seconds: float
    simulated_seconds: float
    joules: float | None
    personal_validation: Metrics | None
    privacy: dict[str, Any] | None
    attendance: dict[str, list[int]]
    held_back: list[float]
    rebalancing: dict[str, dict[str, int]]
    faulty_clients: dict[str, list[int]]


class ScoresSummary(TypedDict):
    holdout: Metrics
    unseen: dict[str, Any]
    baseline: dict[str, Any]
    selected_on: bool
    comparison: dict[str, Metrics] | None
    rivals: NotRequired[dict[str, Metrics]]
    global_model: NotRequired[Metrics | None]
    kept_alone: NotRequired[bool]
    per_client: list[dict[str, Any]]
    client_scores: list[float | None]
    personal_models: list[str]
    threshold: float | None
    alarms: dict[str, Any] | None
    intervals: NotRequired[dict[str, float]]
    forecast: NotRequired[dict[str, Any]]
    better_from_the_past: NotRequired[str | None]
    confusion: NotRequired[list[list[int]]]
    per_class: NotRequired[dict[str, dict[str, float]]]


class VerdictSummary(TypedDict):
    verdict: str | None
    verdict_text: str | None
    verdict_devices: str | None
    verdict_detail: dict[str, Any] | None


class Summary(PlanSummary, ClientsSummary, RoundsSummary, ScoresSummary, VerdictSummary):
    audit: dict[str, Any] | None
    findings: list[str]
    events: list[str]
    started_from: dict[str, Any] | None
