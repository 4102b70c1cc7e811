"""Rules about where things may be said in the source."""

import ast

import pytest
from helpers import ROOT

from flwr_iot.algorithms.catalogue import STRATEGIES
from flwr_iot.tasks import TASKS

APPLICATION = sorted(
    path
    for path in (ROOT / "flwr_iot").rglob("*.py")
    if path.resolve() == path and not {"algorithms", "tasks", "settings"} & set(path.relative_to(ROOT).parts)
)
NAMES = {*STRATEGIES, *TASKS, "binary", "multiclass", "regression"}


def compared_names(source):
    comparisons = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.MatchValue)]
    return {part.value for node in comparisons for part in ast.walk(node) if isinstance(part, ast.Constant)} & NAMES


def test_the_check_can_fail():
    assert compared_names("if kind == 'regression' or name in ('krum', 'x'): pass") == {"regression", "krum"}


@pytest.mark.parametrize("rule", [compared_names, lambda source: "unittest" in source], ids=["names", "mocks"])
def test_the_application_tests_no_strategy_or_kind_by_name_and_mocks_nothing(rule):
    assert len(APPLICATION) > 50
    assert {path.name: found for path in APPLICATION if (found := rule(path.read_text()))} == {}
