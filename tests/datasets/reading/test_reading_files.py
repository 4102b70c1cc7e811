"""Files as people save them give the clean file's result, or a message that says why not."""

import bz2
import gzip
import json
import lzma
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import sensors
from reading_support import read, saved

from flwr_iot.datasets.dataset import blocks_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.datasets.reading import blocks, text

CLEAN = (
    sensors(150)[["heat", "load", "mode", "fan", "state"]]
    .assign(bytes=np.arange(150) ** 2 * 137 % 99_991)
    .rename(columns={"heat": "heat °C"})
)
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


NAMES = tuple(CLEAN)
SPACED = CLEAN.to_csv(index=False, sep=" ")
ATTRIBUTES = "".join(f"@ATTRIBUTE '{name}' {'string' if name == 'mode' else 'numeric'}\n" for name in CLEAN)


def respelled(column, form, **csv):
    return CLEAN.assign(**{column: CLEAN[column].map(form)}).to_csv(index=False, **csv)


SAVED = {
    "semicolons and decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "bars": CLEAN.to_csv(index=False, sep="|"),
    "windows": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(),
    "old mac": TEXT.replace("\n", "\r"),
    "utf-16": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "cp1252": TEXT.encode("cp1252"),
    "title": "Pump readings\nExported,2024-05-01\n\n" + TEXT,
    "padded title": "Pump readings,,,,,\n,,,,,\n" + TEXT,
    "separator hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "empty rows": "\n".join(["", HEADER, "", *LINES[:9], ",,,,,", "   ", *LINES[9:], "", ""]),
    "units": "\n".join([HEADER, "°C,%,,,,B", *LINES]),
    "totals": TEXT + "Total,7000,,,3,1\n",
    "footnote": TEXT + "\nRecorded in hall 3\n",
    "repeated header": "\n".join([HEADER, *LINES[:70], HEADER, *LINES[70:]]),
    "letter case": TEXT.upper(),
    "padding": TEXT.replace(",", " , "),
    "trailing separator": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "index": CLEAN.to_csv(),
    "column order": CLEAN.iloc[:, ::-1].to_csv(index=False),
    "thousands commas": respelled("bytes", "{:,}".format),
    "thousands spaces": respelled("bytes", lambda value: f"{value:,}".replace(",", "\u202f")),
    "thousands points": respelled("bytes", lambda value: f"{value:,}".replace(",", "."), sep=";", decimal=","),
    "units in cells": respelled("load", "{} %".format),
    "line breaks in cells": respelled("mode", lambda mode: mode.replace(" ", "\n")),
    "booleans": respelled("fan", {"on": "TRUE", "off": "0"}),
    "padded footnote": TEXT + "Recorded in hall 3,,,,,\n",
    "dashes for units": "\n".join([HEADER, "-,-,,,,-", *LINES]),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "spaces": SPACED,
    "aligned spaces": "".join(f"  {line.replace(' ', '   ')} \r\n" for line in SPACED.splitlines()),
    "spaces and decimal commas": CLEAN.to_csv(index=False, sep=" ", decimal=","),
    "R's row names": "\n".join([HEADER, *(f'"r{number}",{line}' for number, line in enumerate(LINES))]),
    "comments": "# hall 3, line 2, a, b, c, d\n" * 300
    + "\n".join([HEADER, *LINES[:9], "# restarted, twice", *LINES[9:]]),
    "header in a comment": "# " + TEXT,
    "InfluxDB": "".join(
        "#group,false,false,true,true,true,false\n#datatype,double,double,string,string,string,long\n#default,,,,,,\n"
        + "".join(f",{line}\n" for line in [HEADER, *part])
        + "\n"
        for part in (LINES[:80], LINES[80:])
    ),
    "Zeek": "#separator \\x09\n#unset_field\t-\n#fields\t"
    + CLEAN.to_csv(index=False, sep="\t").replace("\n", "\n#types" + "\tstring" * 6 + "\n", 1)
    + "#close\t2024-05-01-10-00-00\n",
    "ARFF": f"% pumps\n@RELATION pumps\n\n{ATTRIBUTES}\n@DATA\n% from hall 3, mostly\n"
    + "\n".join(LINES).replace("full power", "'full power'"),
    "a logger's four headings": "\n".join(
        ['"TOA5","shed","LG9","7","LG9.1","CPU:a.prg","12","Ten"', HEADER, "degC,%,,,,B", "Avg,Avg,,,,Tot", *LINES]
    ),
    "names below a group": "\n".join([",".join(["Pump 5"] * 6), HEADER, "[°C],[%],,,,[B]", *LINES]),
    "one trailing separator": "\n".join([HEADER, *LINES[:99], LINES[99] + ",,", *LINES[100:]]),
    "one separator short": "\n".join([HEADER + ",", *(line + "," for line in LINES[:-1]), LINES[-1]]),
    "separators alone": TEXT + ",,,,,;;\n,,,,,,,,\n",
    "JSON array": CLEAN.to_json(orient="records", indent=1),
    "JSON array in an object": f'{{"unit": {{"id": 5}}, "feeds": {CLEAN.to_json(orient="records")}}}',
    "JSON Lines with a note": CLEAN.to_json(orient="records", lines=True) + '{"note": "restarted"}',
    "JSON Lines": CLEAN.to_json(orient="records", lines=True),
}


FINGERPRINT = read(CLEAN, target="state").fingerprint()


def assert_clean(data):
    assert data.fingerprint() == FINGERPRINT
    features = data.features.rename(columns=str.lower)
    assert features["load"].tolist() == CLEAN["load"].tolist()
    assert data.y.tolist() == (CLEAN["state"] == "Fault").tolist()


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("block_bytes", [1 << 22, 1500])
def test_text_as_people_save_it(form, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
    assert_clean(read(saved(tmp_path, SAVED[form]), target="state"))


@pytest.mark.parametrize("form", ["units", "totals", "footnote", "padded footnote", "repeated header"])
def test_no_row_is_dropped_in_silence(form, tmp_path):
    assert "left out row" in read(saved(tmp_path, SAVED[form]), target="state").notes[0]


@pytest.mark.parametrize("town", ["Malmö", "är", "Ã©", "µ°±²", "ÅÄÖ åäö", "€"])
def test_accents_are_read_in_either_encoding_and_utf_8_comes_first(town, tmp_path):
    content = CLEAN[["load", "state"]].assign(town=[town, "x"] * 75).to_csv(index=False)
    expected = read(pd.read_csv(saved(tmp_path, content)), target="state").features["town"].tolist()
    for encoding in ("utf-8", "cp1252")[: 1 if town == "Ã©" else 2]:
        assert read(saved(tmp_path, content.encode(encoding)), target="state").features["town"].tolist() == expected


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_a_file_with_no_header_keeps_every_row(separator, tmp_path):
    path = saved(tmp_path, "\ufeff" + CLEAN.to_csv(index=False, header=False, sep=separator))
    assert_clean(read(path, target="state", columns=NAMES))
    data = read(path, target="5")
    assert (data.features["2"].tolist(), data.rows[0]) == (CLEAN["load"].tolist(), 1)
    assert "has no header" in data.notes[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["20,5", "3,25"], [20.5, 3.25]), (["7 V", "9 V"], [7, 9]), (["a b", "c d"], ["a b", "c d"])],
)
def test_a_single_column_is_not_split(cells, expected, tmp_path):
    assert read(saved(tmp_path, "\n".join(["x", *cells])), labels_optional=True).features["x"].tolist() == expected


def test_a_first_row_with_gaps_is_no_title(tmp_path):
    data = read(saved(tmp_path, "20.5,,,,ok,\n" + "\n".join(LINES)), target="5")
    assert (len(data.y), data.features["1"][0]) == (151, 20.5)


def test_each_formats_own_mark_for_a_missing_cell(tmp_path):
    arff = "@relation r\n@attribute mode {a,b}\n@attribute y {0,1}\n@data\na,0\n?,1\nb,0\n"
    zeek = "#fields\tmode\ty\na\t0\n-\t1\nb\t0\n"
    for content in (arff, zeek):
        assert read(saved(tmp_path, content), target="y").features["mode"].isna().tolist() == [False, True, False]


def test_json_lines_may_nest_change_type_and_lack_keys(tmp_path):
    records = [{"y": 0, "air": {"heat": 1.234}}, {"y": 1, "air": {"heat": "n/a"}, "load": 2}, {"load": 3, "y": 0}]
    data = read(saved(tmp_path, "\n\n".join(map(json.dumps, records)), "a.jsonl"), target="y", decimal=",")
    np.testing.assert_equal(data.features[["air.heat", "load"]].to_numpy(), [[1.234, np.nan], [np.nan, 2], [np.nan, 3]])
    assert data.rows.tolist() == [1, 3, 5]


def test_other_formats(tmp_path):
    CLEAN.assign(blob=b"\xff").to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"About": ["pumps"]}).to_excel(workbook, sheet_name="notes")
        CLEAN.to_excel(workbook, sheet_name="data", startrow=2, startcol=1, index=False)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("1.csv", CLEAN[:50].to_csv(index=False))
        archive.writestr("2.csv.gz", gzip.compress(CLEAN[50:].to_csv(index=False).encode()))
    CLEAN.to_parquet(tmp_path / "a.parquet.gzip", compression="gzip")
    saved(tmp_path, gzip.compress(CLEAN.to_parquet()), "a.parquet.gz")
    saved(tmp_path, bz2.compress(SAVED["JSON Lines"].encode()), "a.jsonl.bz2")
    saved(tmp_path, gzip.compress(TEXT.encode()), "a [1].CSV.GZ")
    saved(tmp_path, lzma.compress(TEXT.encode()), "a.csv.xz")
    paths = list(tmp_path.iterdir())
    assert len(paths) == 8
    for path in paths:
        assert_clean(read(path, target="State"))


def test_a_workbooks_true_numbers_have_no_decimal_mark(tmp_path):
    frame = pd.DataFrame({"a": [1.234, 2.345, 7.001], "b": ["1,5", "2,25", "3,5"], "y": [0, 1, 0]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert read(tmp_path / "a.xlsx", target="y").features.iloc[0].tolist() == [1.234, 1.5]


def test_columns_of_other_types_are_converted_or_named(tmp_path):
    rows = np.arange(len(CLEAN))
    odd = CLEAN.assign(
        ticket=[uuid.UUID(int=int(row)) for row in rows],
        band=pd.cut(CLEAN["load"], 2).astype("interval"),
        quarter=pd.PeriodIndex(["2024Q1", "2024Q2"] * 75, freq="Q"),
        waited=pd.to_timedelta(rows % 7 * 1500, "ms"),
        price=[Decimal(int(row % 5)) / 8 for row in rows],
        taps=[[1, int(row)] for row in rows],
    )
    table = pa.table(odd.drop(columns="ticket")).append_column(
        "ticket", pa.array([each.bytes for each in odd["ticket"]], pa.uuid())
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    frame = odd.assign(load=pd.arrays.SparseArray(CLEAN["load"]), phase=rows % 2 * 1j)
    for source in (tmp_path / "a.parquet", frame):
        data = read(source, target="state", decimal=",")
        assert data.left_out == dict.fromkeys(["ticket", "taps"], "an identifier or free text")
        assert data.features[["waited", "price", "load"]].iloc[1].tolist() == [1.5, 0.125, CLEAN["load"][1]]
        assert data.features[["band", "quarter"]].nunique().tolist() == [2, 2]


def test_a_folder_matches_columns_by_name(tmp_path):
    (tmp_path / "more").mkdir()
    CLEAN[:60].to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    CLEAN[60:].iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "more/b.parquet", index=False)
    saved(tmp_path, "hello", "README.md")
    assert_clean(read(tmp_path, target="state"))
    data = read(tmp_path, target="state", client_per_file=True)
    assert data.owners.value_counts().to_dict() == {"a.csv": 60, "more/b.parquet": 90}
    assert "README.md" in data.notes[0]


def test_a_folder_of_different_devices_is_refused(tmp_path):
    for task in ("modbus", "weather"):
        KNOWN_TABLES[task].stand_in(np.random.default_rng(0))[:50].to_csv(tmp_path / f"{task}.csv", index=False)
    with pytest.raises(DataError, match=r"weather\.csv has none of the features"):
        read(tmp_path)


def test_plain_text_is_a_table_only_in_a_folder_with_no_other(tmp_path):
    saved(tmp_path, SPACED, "pump.txt")
    saved(tmp_path, "About these files", "readme.txt")
    assert_clean(read(tmp_path, target="state"))
    saved(tmp_path, TEXT)
    assert list(read(tmp_path, target="state").files.categories) == ["table.csv"]


def test_partitions_are_columns_and_working_folders_are_no_data(tmp_path):
    CLEAN.to_parquet(tmp_path, partition_cols=["mode", "state"], index=False)
    saved(tmp_path, CLEAN.to_parquet(), "_temporary/0/part-0.parquet")
    saved(tmp_path, "", "_SUCCESS")
    data, expected = read(tmp_path, target="state"), read(CLEAN, target="state")
    assert sorted(zip(data.row_hashes, data.y, strict=True)) == sorted(
        zip(expected.row_hashes, expected.y, strict=True)
    )
    assert data.notes == ["_temporary/0/part-0.parquet is in a working folder, so it was skipped."]
    (part,) = blocks_like(data.schema, next(tmp_path.glob("mode=eco/state=ok/*")))
    assert (set(part.features["mode"]), set(part.y)) == ({"eco"}, {0})


def test_an_encrypted_zip_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", TEXT)
        archive.filelist[0].flag_bits |= 1
    with pytest.raises(DataError, match=r"a\.zip is encrypted"):
        read(tmp_path / "a.zip", target="state")


def test_rows_keep_their_numbers_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 300)
    lines = ["Title", HEADER.replace("°", ""), *LINES[:40], "", "# a note", *LINES[40:], "20,broken,éco,on,ok,1"]
    with pytest.raises(DataError, match=f"table.csv, column 'load', row {len(lines)}: 'broken'"):
        read(saved(tmp_path, "\n".join(lines).encode("cp1252")), target="state")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "no rows"),
        (bytes(range(256)) * 9, {}, "table.csv"),
        ("1,2\n3,4\n5,6\n", {}, "no column 'state'. Choose from: 1, 2"),
        ("1,2\n3,4\n5,6\n", {"columns": ("a", "b", "state")}, "2 columns, but --columns names 3"),
        ("0,1,2\n3,4,1\n5,6,0\n", {}, "could be a header or readings"),
        ("a,b,state\n1,20,5,ok\n2,21,5,bad\n", {}, "row 2: 4 cells"),
        ('{"state": 1}\n{"state": ', {}, "row 2: JSON Lines need one whole object"),
        ("@relation r\n@attribute state real\n@data\n{0 1}\n", {}, "sparse ARFF"),
        (TEXT, {"exclude": ("laod",)}, "Did you mean 'load'"),
        (TEXT, {"pivot": ("mode",)}, "--pivot takes two columns"),
        (TEXT, {"client_per_folder": True}, "table.csv is in none"),
        (TEXT, {"target": "stat"}, "Did you mean 'state'"),
        (TEXT, {"target": None}, "--target"),
        (TEXT, {"features": ("loads",)}, "Did you mean 'load'"),
        (TEXT, {"features": ("state",)}, "is the target"),
        (TEXT, {"anomaly": "falt"}, "Did you mean 'fault'"),
        (TEXT.replace("fan", "State"), {}, "both named"),
        (TEXT + '"1,2,eco,on,ok,3\n' + LINES[0], {}, "row 152: a quote is opened"),
        (TEXT + "1,2,eco\n", {}, "row 152: 3 cells"),
        (TEXT + "1,1e99,eco,on,ok,3\n", {}, "column 'load', row 152: 1e.99 is too large"),
        (TEXT.replace("Fault", "ok"), {}, "only the label 'ok'"),
        ('a,state\n"1,234",ok\n"2,345",bad\n"7,001",ok\n', {}, "decimals or thousands"),
        (",".join(f"c{index}" for index in range(5001)) + "\n" + "1," * 5000 + "1\n", {}, "more than 5,000 columns"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_message_names_the_cause(content, arguments, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path, content), **{"target": "state", **arguments})


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx", "a.zip"])
def test_a_damaged_file_is_named(name, tmp_path):
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        read(saved(tmp_path, TEXT, name), target="state")


@pytest.mark.parametrize(("limit", "what"), [("MOST_ROWS", "rows"), ("MOST_CELLS", "cells")])
def test_too_large_a_table_is_refused_before_parsing_but_can_be_read_in_blocks(limit, what, tmp_path, monkeypatch):
    schema = read(CLEAN, target="state").schema
    CLEAN.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(blocks, limit, 40 if what == "rows" else 200)
    paths = (saved(tmp_path, TEXT), tmp_path / "a.parquet", CLEAN)
    assert [sum(len(block.y) for block in blocks_like(schema, path)) for path in paths] == [150] * 3
    monkeypatch.setattr(text, "_Parser", None)
    for path in paths:
        with pytest.raises(DataError, match=f"{what}, which is the limit"):
            read(path, target="state")
