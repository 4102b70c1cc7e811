"""What `fetch` does without a network."""

import pytest

from flwr_iot.datasets import fetch
from flwr_iot.errors import DataError


def saved(folder, content, name):
    (folder / name).write_bytes(content)
    return folder / name


def test_the_homes_are_joined_and_checked(tmp_path, monkeypatch):
    weather = saved(tmp_path, b"outdoor_dry_bulb_temperature,outdoor_relative_humidity\n20,80\n22,60\n", "weather.csv")
    home = saved(tmp_path, b"non_shiftable_load,solar_generation\n1.0004,0\n3,10\n", "home.csv")
    with pytest.raises(DataError, match="not the published ones"):
        fetch.DOWNLOADS["homes"].finish([weather, home, home], tmp_path)
    monkeypatch.setattr(fetch, "HOMES_MEANS", {"load": 2, "humidity": 70})
    assert "--horizon 24" in fetch.DOWNLOADS["homes"].finish([weather, home, home], tmp_path)
    assert (tmp_path / "homes.csv").read_text().splitlines()[2:4] == [
        "2016-08-01 00:00:00,h01,3.0,10,22,60",
        "2016-07-31 23:00:00,h02,1.0,0,20,80",
    ]


@pytest.mark.parametrize(("name", "said"), [("meters", "fetch homes"), ("fleet", "synthetic"), ("modbus", "TON_IoT")])
def test_a_known_table_with_no_download_says_where_its_real_data_is(tmp_path, name, said):
    text = fetch.fetch(name, tmp_path)
    assert said in text
    assert ("TON_IoT" in text) == (name == "modbus")
