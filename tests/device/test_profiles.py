"""Kinds of device: their shares, times, energy and hours online."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flwr_iot import SettingsError
from flwr_iot.device.faults import Faults
from flwr_iot.settings.profiles import Profile, read_profiles
from flwr_iot.settings.resolved import FaultRates
from flwr_iot.simulation import Run

HEADER = "kind,share,speed,link,power,hours\n"
DAY = 86_400


def test_times_and_joules_are_those_of_each_kind(run, tmp_path):
    (path := tmp_path / "kinds.csv").write_text(HEADER + "mains,3,50,2000,4,24\nbattery,1,5,100,0.5,24\n")
    results = run(strategy="fedavg", profiles=path, clients=8, rounds=2)
    logs = results.clients
    slow, sent = logs["simulated_seconds"] > 2 * logs["simulated_seconds"].min(), logs["bytes_down"] + logs["bytes_up"]
    seconds = np.where(slow, logs["steps"] / 5 + sent / 100, logs["steps"] / 50 + sent / 2000)
    assert logs["client"][slow].nunique() == 2
    np.testing.assert_allclose(logs["simulated_seconds"], seconds, atol=1e-4)
    np.testing.assert_allclose(logs["joules"], seconds * np.where(slow, 0.5, 4))
    np.testing.assert_allclose(results.rounds["joules"], logs.groupby("round")["joules"].sum())
    path.write_text(HEADER + "mains,1,50,2000,4,24\n")
    with pytest.raises(SettingsError, match="began with --profiles"):
        Run.resumed(results.folder, {"rounds": 3})


def test_devices_work_only_in_their_hours(run):
    kinds = pd.DataFrame({"share": [1], "speed": [1 / 3600], "link": [1e9], "power": [1], "hours": [3.5]})
    results = run(strategy="fedavg", profiles=kinds, rounds=25, local_epochs=1, batch_size=999)
    ends = results.rounds.set_index("round")["simulated_seconds"].cumsum()
    logs = results.clients
    began = logs["round"].map(ends - logs.groupby("round")["simulated_seconds"].max())
    assert set(logs["status"]) == {"took part", "dropped out"}
    assert ends.iloc[-1] > DAY
    for _, own in logs.assign(began=began % DAY, ended=(began + logs["simulated_seconds"]) % DAY).groupby("client"):
        moments = np.sort([*own["began"], *own["ended"]])
        assert np.diff([*moments, moments[0] + DAY]).max() > DAY - 3.5 * 3600 - 1  # one stretch of each day
    cut_off = logs[logs["status"] == "dropped out"]
    assert (cut_off["joules"] < 3600).all()
    assert not cut_off["bytes_up"].any()


@given(st.integers(0, 99), st.floats(0, 1e6), st.integers(1, 6), st.floats(1, 20))
def test_the_server_waits_until_enough_are_online_and_no_longer(seed, now, count, hours):
    profiles = Profile("always", 1, 1, 1, 1), Profile("sometimes", 5, 1, 1, 1, hours)
    faults = Faults(FaultRates(profiles=profiles), seed, 6, range(6))
    wait, looks = faults.wait_for(count, now), np.arange(0, DAY, 1800)
    counts, then = np.array([len(faults.online(now + look)) for look in looks]), len(faults.online(now + wait))
    assert then >= min(count, counts.max())
    assert (counts[looks < wait - 1] < min(count, then)).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER, "a share above 0"),
        (HEADER + "a,1,0,1,1,24", "speed in row 1 is '0'"),
        (HEADER + "a,1,1,nan,1,24", "link in row 1"),
        (HEADER + "a,1,1,1,1,25", "hours in row 1"),
        (HEADER + "a,1,1,1", "power in row 1 is ''"),
        (HEADER + "a,1,1,1,1,1,1", "more cells"),
        ("share,speed,link\n1,1,1", "lacks the column 'power'"),
        ("share,speed,link,watts\n1,1,1,1", "unknown column 'watts'"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, cause):
    if text:
        (tmp_path / "kinds.csv").write_text(text)
    with pytest.raises(SettingsError, match=cause):
        read_profiles(str(tmp_path / "kinds.csv"))
