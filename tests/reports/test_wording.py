"""What the report makes of a summary."""

import pytest

from flwr_iot.reports import facts
from flwr_iot.reports.devices import DeviceScores
from flwr_iot.reports.links import Links, in_time_order
from flwr_iot.reports.scores import comparison_table, verdict_of
from flwr_iot.reports.tables import TextTable, number, numbers


def detector(name, federated, alone, recall=0.5):
    arms = {"holdout": federated, "alone": alone}
    return {"name": name} | {arm: {"f1": f1, "recall": recall, "accuracy": 1} for arm, f1 in arms.items()}


def test_losers_come_first_and_a_device_with_nothing_to_find_has_no_gain():
    entries = [
        detector("quiet", None, None, recall=None),
        detector("a", 0.9, 0.2),
        detector("b", 0.5, 0.6),
        detector("false", 0.0, None, recall=None),
        detector("level", 0.7, 0.7001),
    ]
    devices = DeviceScores({"headline": "f1", "per_client": entries, "held_back": [0, 0.8, 0.3, 0, 0]})
    assert [row[:5] for row in devices.table(None).rows] == [
        ["b", "0.500", "0.600", "-0.100", "harms"],
        ["level", "0.700", "0.700", "0.000", ""],
        ["a", "0.900", "0.200", "+0.700", "helps"],
        ["quiet", "quiet", "quiet", "–", ""],
        ["false", "false alarm", "quiet", "–", ""],
    ]
    assert (devices.gains < 0).tolist() == [False, False, True, False, False]
    assert "a (80%), b (30%)." in devices.held_back_line()


def test_the_marks_are_the_verdicts():
    changes = {"a": -0.2, "b": -0.004, "c": 0.004, "d": 0.3}
    entries = [detector(name, 0.5 + change, 0.5) for name, change in changes.items()]
    devices = DeviceScores({"headline": "f1", "per_client": entries, "verdict_detail": {"gain": 1, "lose": ["a"]}})
    assert [row[3:5] for row in devices.table(None).rows] == [
        ["-0.200", "harms"],
        ["-0.004", ""],
        ["+0.004", ""],
        ["+0.300", "helps"],
    ]


def test_every_rival_stands_in_the_table():
    summary = {
        "headline": "mae",
        "client_names": ["ash", "elm"],
        "holdout": {"mae": 9.814},
        "comparison": {"alone": {"mae": 12.3}, "pooled": {"mae": 8.0}},
        "rivals": {"linear": {"mae": 14.0}, "boosted_trees": {"mae": 12.5}},
        "baseline": {"name": "the mean", "mae": 40.0},
    }
    assert comparison_table(summary).rows == [
        ["Federated", "9.8"],
        ["Each device alone", "12.3"],
        ["  alone: linear", "14.0"],
        ["  alone: boosted trees", "12.5"],
        ["All rows pooled", "8.0"],
        ["Baseline: the mean", "40.0"],
    ]
    assert verdict_of(summary).meaning.startswith("MAE is how far")


@pytest.mark.parametrize(("rows", "words"), [(0, "needed none of"), (1200, "needed 1,200 of")])
def test_the_servers_rows_are_told(rows, words):
    assert words in facts.privacy_lines({"server_rows": rows})[0]


@pytest.mark.parametrize(
    ("held_out", "more", "ending"),
    [
        (200, {}, "and 200 are held out."),
        (150, {"classes": {"a": 600, "b": 400}}, "That leaves 50 in the gaps between the parts."),
        (150, {"classes": {"a": 600, "b": 390}}, "leaves 50 in the gaps between the parts, or with no target."),
        (1000, {"split": "client"}, "1,000 are held out in turn."),
    ],
)  # fmt: skip
def test_every_row_is_accounted_for(held_out, more, ending):
    rows = {"total": 1000, "train": 700, "global_test": 100, "holdout": held_out}
    assert facts.data_lines({"rows": rows, "target": "y"} | more)[0].endswith(ending)


def test_a_column_has_one_precision_and_zero_has_no_sign():
    assert numbers([9.876, 12.34, -0.001, None, 5.0]) == ["9.88", "12.34", "0.00", "–", "5.00"]
    assert numbers([0.00012, 0.00034]) == ["0.00012", "0.00034"]
    assert number(-0.0) == "0.000"


@pytest.mark.parametrize("starts", [["row 9", "row 80", "row 1,000"], ["time -2", "time 0.5", "time 1e+12"]])
def test_alarms_with_no_dates_go_by_their_numbers(starts):
    alarms = TextTable.of("alarms", "", {"Start": starts[::-1]})
    assert [start for (start,) in in_time_order(alarms).rows] == starts


def test_a_partitions_client_does_not_lead_to_the_device_of_that_number():
    links = Links(["1", "2"], None)
    assert links.targets(TextTable.of("devices", "", {"Client": ["0", "1", "2"]})) == {}
    assert links.targets(TextTable.of("devices", "", {"Device": ["2", "3"]})) == {(0, 0): "timeline-2"}
