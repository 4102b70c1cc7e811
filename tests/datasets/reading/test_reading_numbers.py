"""Numbers are read to the right value or refused: their marks, their units, and the codes for no reading."""

import json

import numpy as np
import pandas as pd
import pytest
from reading_support import read, saved

from flwr_iot.datasets.dataset import blocks_like, load_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.reading import text

RNG = np.random.default_rng(0)
HEAT = RNG.normal(21, 2, 200).round(1)
SPREAD = RNG.lognormal(4, 1, 200).round()


def table(tmp_path, cells, name="table.csv", other="7"):
    rows = "".join(f"{cell};{other};{index % 2}\n" for index, cell in enumerate(cells))
    return saved(tmp_path, "x;other;y\n" + rows, name)


def values(data):
    return data.features["x"].tolist()


@pytest.mark.parametrize("bare", [["0"], ["-999"], ["0", "-999"]])
def test_a_bare_number_does_not_make_decimals_thousands(bare, tmp_path):
    cells = ["18.250", "19.100", "22.407", *bare]
    assert values(read(table(tmp_path, cells), target="y")) == list(map(float, cells))


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["1.234", "5.678"], "7", [1.234, 5.678]),
        (["1.234", "5.678"], "7,5", [1234, 5678]),
        (["1,234", "5,678"], "7,5", [1.234, 5.678]),
        (["1,234", "5,678"], "7.5", [1234, 5678]),
        (["1 234,567", "5,678"], "7", [1234.567, 5.678]),
        (["1,234e2", "5,678e0"], "7", [123.4, 5.678]),
        (["1'234.5", "(2)", "3-", "−4"], "7", [1234.5, -2, -3, -4]),
        (["2.5 m³/h", "0", "3m³/h"], "7", [2.5, 0, 3]),
        (["$1,200.50", "$3"], "7", [1200.5, 3]),
    ],
)
def test_what_a_file_proves_of_its_marks(cells, other, expected, tmp_path):
    assert values(read(table(tmp_path, cells, other=other), target="y")) == expected


@pytest.mark.parametrize("cells", [["1,234", "2,345"], ["1.230", "512", "64", "7", "2.048"]])
def test_an_ambiguous_mark_is_refused_and_settled_by_the_flag(cells, tmp_path):
    with pytest.raises(DataError, match=r"decimals or thousands.*--decimal"):
        read(table(tmp_path, cells), target="y")
    one, other = (values(read(table(tmp_path, cells), target="y", decimal=mark))[0] for mark in ",.")
    assert sorted([one, other]) == [float(cells[0].replace(",", ".")), int(cells[0][0] + cells[0][2:])]


def test_a_mark_that_comes_late_is_not_guessed(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2000)
    path = table(tmp_path, [*(str(row % 50) for row in range(3000)), "1,234", "3"])
    with pytest.raises(DataError, match="decimals or thousands"):
        read(path, target="y")
    with pytest.raises(DataError, match="decimals or thousands"):
        list(blocks_like(read(table(tmp_path, "1234", "model.csv"), target="y").schema, path))


@pytest.mark.parametrize(
    ("trained", "cells", "other", "expected"),
    [
        (["20.5", "3.25"], ["20,5", "1.234,5"], "7", [20.5, 1234.5]),
        (["20.5", "3.25"], ["19,424"], "7,5", [19.424]),
        (["20,5", "3,25"], ["19,424"], "7", [19.424]),
        (["1.234,5", "3,25"], ["19.424"], "7", [19424]),
        (["1,234.5", "3.25"], ["19,424"], "7", [19424]),
        (["20.5", "3.25"], ["19,424"], "7", None),
        (["20,5", "3,25"], ["19.424"], "7", None),
        (["20.512", "3.251"], ["19.424"], "7,5", None),
    ],
)
def test_a_model_remembers_the_number_format(trained, cells, other, expected, tmp_path):
    schema = read(table(tmp_path, trained), target="y").schema
    if expected is None:
        with pytest.raises(DataError, match="decimals or thousands"):
            load_like(schema, table(tmp_path, cells, other=other))
        assert values(load_like(schema, table(tmp_path, cells), decimal=cells[0][2])) == [19.424]
    else:
        assert values(load_like(schema, table(tmp_path, cells, other=other))) == expected


@pytest.mark.parametrize(("one", "other"), [("bar", "psi"), ("°C", "°F"), ("mW", "MW"), ("€", "$")])
@pytest.mark.parametrize("in_cells", [True, False])
def test_two_units_are_refused_by_name(one, other, in_cells, tmp_path):
    for name, unit in (("a.csv", one), ("b.csv", other)):
        path = table(tmp_path, [f"{value} {unit}" if in_cells else value for value in HEAT], name)
        if not in_cells:
            path.write_text(path.read_text("utf-8").replace("\n", f"\n[{unit}];;\n", 1), "utf-8")
    schema = read(tmp_path / "a.csv", target="y").schema
    for attempt in (lambda: read(tmp_path, target="y"), lambda: load_like(schema, tmp_path / "b.csv")):
        with pytest.raises(DataError) as refusal:
            attempt()
        assert f"is in {other}, but" in str(refusal.value)
        assert f" {one}." in str(refusal.value)
    assert values(load_like(schema, pd.DataFrame({"x": [2.5]}))) == [2.5]


@pytest.mark.parametrize(
    ("odd", "share", "message"),
    [
        ("1.5 kW", 1, "is in kW, but the rest of the column is in W"),
        ("1.5 kW", 100, "is in kW, but the rest of the column is in W"),
        ("1.5e40 W", 1, r"1\.5e\+40 is too large"),
        ("1,5 W", 1, "not a number with the decimal mark '.'"),
        ("v1.5", 1, "is not a number"),
    ],
)
def test_a_bad_cell_is_blamed_on_its_true_cause(odd, share, message, tmp_path):
    with pytest.raises(DataError, match=f"row 202: .*{message}"):
        read(table(tmp_path, [*(f"{value} W" for value in HEAT), *[odd] * share]), target="y")


def coded(readings, *codes):
    return pd.DataFrame({"x": [*readings, *codes], "y": np.arange(len(readings) + len(codes)) % 2})


@pytest.mark.parametrize(
    ("readings", "codes"),
    [
        (HEAT, [-200]),
        (HEAT - 25, [-99.9]),
        (HEAT, [-9999, -999, 999.9]),
        (HEAT, [65535]),
        (HEAT, [9.9e37]),
        (SPREAD, [-200]),
        ([*HEAT - 25, 5000], [-999]),
        (RNG.integers(0, 361, 200), [999]),
    ],
)
def test_a_repeated_far_off_code_is_missing(readings, codes):
    data = read(coded(readings, *codes * 3), target="y")
    np.testing.assert_equal(values(data), [*readings, *[np.nan] * 3 * len(codes)])
    assert list(data.schema.columns[0].missing) == codes
    assert "pass --missing none" in data.notes[0]


@pytest.mark.parametrize(
    ("readings", "extras"),
    [
        (HEAT + 400, [0] * 50),
        (HEAT, [-999]),
        (HEAT, [2000] * 9),
        (np.minimum(SPREAD * 3, 999), [999] * 9),
        (RNG.integers(0, 1 << 16, 200), [65535] * 9),
        ([0, 512, 8192] * 20, [65535] * 9),
        (RNG.integers(-95, -40, 200), [-100] * 9),
        (RNG.integers(0, 30, 200) * 100, [-100] * 9),
        ([0] * 60, [-999] * 9),
    ],
)
def test_a_true_reading_is_no_code(readings, extras):
    data = read(coded(readings, *extras), target="y")
    assert (values(data), data.notes) == ([*readings, *extras], [])


def test_a_code_holds_in_the_target_in_other_columns_and_in_later_tables():
    frame = pd.DataFrame({"x": HEAT, "clean": HEAT * 2, "deep": HEAT * 30 - 900, "y": SPREAD})
    frame.loc[:3, "x"] = frame.loc[0, ["deep", "y"]] = -300
    data = read(frame, target="y")
    assert np.isnan([*data.features.iloc[0], data.y[0]]).tolist() == [True, False, False, True]
    later = load_like(data.schema, frame[:1].assign(clean=-300))
    assert np.isnan([*later.features.iloc[0], later.y[0]]).tolist() == [True, True, False, True]
    kept = read(frame, target="y", missing=("none",))
    assert (values(kept)[0], kept.y[0], kept.notes) == (-300, -300, [])


def test_a_code_that_a_model_has_not_met_is_remarked_on():
    later = load_like(read(coded(HEAT), target="y").schema, coded(HEAT, -999, -999))
    assert (values(later)[-1], "looks like a code" in later.notes[0]) == (-999, True)


def test_given_codes_may_be_words_and_spare_a_label(tmp_path):
    data = read(table(tmp_path, [*HEAT, 0, "OL", -999, -999]), target="y", missing=("0", "ol"))
    np.testing.assert_equal(values(data)[-4:], [np.nan, np.nan, -999, -999])
    assert not np.isnan(data.y).any()


def spelt(value, places, decimal, thousands, unit):
    digits = f"{value:,.{places}f}" if isinstance(places, int) else f"{value:{places}}"
    return digits.translate({ord(","): thousands, ord("."): decimal}) + unit


def random_file(rng, folder):
    """Return a table of numbers as a file, the flags that its layout needs, and its values."""
    rows, names = int(rng.choice([2, 5, 30, 120])), ["a", "b", "c"][: rng.integers(1, 4)]
    decimal = str(rng.choice([".", ","]))
    thousands = str(rng.choice(["", "", ".,"[decimal == "."], " ", "'"]))
    cells, truth = {}, {}
    for name in names:
        places = [0, 1, 3, 3, 5, ".3e", ".6g"][rng.integers(7)]
        numbers = rng.normal(rng.choice([0, 3]), 1, rows) * 10.0 ** rng.integers(0, 7)
        unit = str(rng.choice(["", "", "", " kPa", "%"]))
        cells[name] = [spelt(number, places, decimal, thousands, unit) for number in numbers]
        truth[name] = [float(spelt(number, places, ".", "", "")) for number in numbers]
        for row in rng.choice(rows, rng.integers(2)):
            cells[name][row], truth[name][row] = [("0", 0), ("NA", np.nan)][rng.integers(2)]
    written = "".join(cell for column in cells.values() for cell in column)
    # With no comma anywhere, 1.234 is by the manual a decimal, whatever its writer meant.
    flags = {"decimal": ","} if thousands == "." and "," not in written else {}
    frame = pd.DataFrame(cells).assign(y=np.arange(rows) % 2)
    separator, layout = str(rng.choice(list(",;\t| "))), rng.integers(11)
    content = frame.to_csv(index=False, sep=separator)
    if layout == 1:
        content, flags = content.split("\n", 1)[1], flags | {"columns": tuple(frame)}
    elif layout == 2:
        content = f"Pressure log\n\n# rig 4\n{content}".replace("\n", "\r\n")
    elif layout == 3:
        content = frame.to_csv(sep=separator, index_label=False, quoting=1)
    elif layout == 4:
        content = "#fields\t" + frame.to_csv(index=False, sep="\t")
    elif layout == 5:
        attributes = "".join(f"@attribute {name} real\n" for name in frame)
        content = f"@relation r\n{attributes}@data\n{frame.to_csv(index=False, header=False)}"
    elif layout == 6:
        content = "\n".join(map(json.dumps, frame.to_dict("records")))
    elif layout == 7:
        long = frame.assign(ts=1_700_000_000 + np.arange(rows)).melt("ts", var_name="field")
        content, flags = long.to_csv(index=False, sep=separator), flags | {"pivot": ("field", "value")}
    elif layout == 8:
        return saved(folder, frame.to_parquet(), "a.parquet"), flags, truth
    return saved(folder, content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))), flags, truth


def test_a_random_table_of_numbers_is_read_back_equal_or_refused(tmp_path):
    cases, refused = 200, 0
    for seed in range(cases):
        path, flags, truth = random_file(np.random.default_rng(seed), tmp_path)
        try:
            data = read(path, target="y", features=tuple(truth), missing=("none",), **flags)
        except DataError:
            refused += 1
            continue
        np.testing.assert_equal(data.features.to_dict("list"), truth, f"seed {seed}")
        np.testing.assert_equal(load_like(data.schema, path).features.to_dict("list"), truth, f"seed {seed}")
    assert refused < cases / 10
