"""The deployment's two apps, over a grid in this process."""

import base64
import io
import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from deployment_support import NAMES, FakeGrid, Killed, pump, with_plain_test_sums, write_fleet
from flwr.app import Message, RecordDict
from helpers import environment, model_bytes

from flwr_iot import Config, RunFailedError, SettingsError, export, predict
from flwr_iot.deployment import device, roster
from flwr_iot.deployment.courier import RealDevices
from flwr_iot.deployment.exchange import Counts, Scores, packed, read, record
from flwr_iot.device.questions import Description
from flwr_iot.engines import remote
from flwr_iot.engines.private import state_from_bytes, state_to_bytes
from flwr_iot.simulation import Run
from flwr_iot.store.checkpoint import Checkpoint
from flwr_iot.store.model_files import load_model
from flwr_iot.strategies.records import to_record, to_weights

WATTS = {"target": "watts", "window": 0}
NO_TABLE = {"data": ""}
NO_LABELS = {"unsupervised": True, "rounds": ""}


@pytest.fixture
def grid(tmp_path, monkeypatch, request):
    monkeypatch.setattr(roster, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(remote, "_POLL_SECONDS", 0.001)
    if "report" not in request.node.name:  # drawing it would take most of the time
        monkeypatch.setattr("flwr_iot.deployment.run.run_report", lambda *_: {})
    write_fleet(tmp_path)
    return FakeGrid(tmp_path)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "flwr")
    return caplog


def kill_in(grid, fatal):
    def on_round(number):
        if number == fatal:
            grid.on_round = lambda number: None
            raise Killed

    grid.on_round = on_round
    return pytest.raises(Killed)


def test_it_scores_like_the_simulation_and_by_device_from_counts(grid, tmp_path):
    results = grid.run(rounds=12)
    settings = {"data": tmp_path / "devices", "client_per_file": True, "target": "state", "rounds": 12}
    config = Config(**settings, features="heat,load,mode", engine="local", compare=False, out=tmp_path / "simulated")
    with Run.new(config) as run:
        simulated = run.finish(report=False)
    fresh, summary = pump(20), results.summary
    ours, theirs = (predict(each.folder, fresh).scores["f1"] for each in (results, simulated))
    assert ours > 0.9
    assert ours == pytest.approx(theirs, abs=0.04)
    assert (summary["client_names"], summary["client_rows"]) == (list(NAMES), simulated.summary["client_rows"])
    assert summary["client_classes"] == simulated.summary["client_classes"]
    assert results.config.bound
    for name, client in zip(NAMES, summary["per_client"], strict=True):
        table = pd.read_csv(tmp_path / f"devices/{name}.csv")
        alarms = predict(grid.model_of(name), table).frame["prediction"][-client["rows"] :] == "fault"
        faults = table["state"][-client["rows"] :] == "fault"
        assert client["holdout"]["f1"] == pytest.approx(2 * (alarms & faults).sum() / (alarms.sum() + faults.sum()))


@pytest.mark.parametrize(
    "settings",
    [
        {}, {"target": "watts", "personal": "ditto"}, {"unsupervised": True, "rounds": 1},
        {"strategy": "scaffold", "split": "blocks", "compress": "topk", "keep_best": True},
    ],
    ids=str,
)  # fmt: skip
def test_a_server_with_no_table_gives_the_simulations_models_byte_for_byte(grid, tmp_path, monkeypatch, settings):
    with_plain_test_sums(monkeypatch)
    write_fleet(tmp_path, [pump(seed, 1800 + 400 * seed, level=6 * seed, bias=30 * seed) for seed in range(3)])
    deployed = grid.run(**NO_TABLE | settings)
    settings = {"target": "state", "features": "heat,load,mode", "rounds": 4, "compare": False} | settings
    config = Config(
        **settings, data=tmp_path / "devices", client_per_file=True, engine="local", out=tmp_path / "simulated"
    )
    with Run.new(config) as run:
        simulated = run.finish(report=False)
    assert model_bytes(deployed.folder) == model_bytes(simulated.folder)
    assert deployed.summary["server_rows"] == simulated.summary["server_rows"] == 0
    assert deployed.summary["client_scores"] == pytest.approx(simulated.summary["client_scores"])
    assert deployed.holdout == pytest.approx(simulated.holdout, abs=5e-3)
    for name in NAMES:  # with the device's own weights and scale, and the threshold and alarm rule that suit those
        table = tmp_path / f"devices/{name}.csv"
        own, rehearsed = predict(grid.model_of(name), table).frame, predict(simulated, table, client=table.name).frame
        assert own.iloc[:, :2].equals(rehearsed.iloc[:, :2])


def test_runs_whose_folders_share_a_name_keep_a_model_each(grid, tmp_path):
    grid.run(**NO_TABLE, out=str(tmp_path / "faults/v1"))
    faults = model_bytes(grid.model_of("pump-1", "v1"))
    for rounds in (2, 3):
        grid.run(**NO_TABLE | WATTS, out=str(tmp_path / "power/v1"), rounds=rounds)
    assert model_bytes(grid.model_of("pump-1", "v1")) == faults
    assert load_model(grid.model_of("pump-1", "v1-2")).blueprint.target.name == "watts"
    assert not grid.model_of("pump-1", "v1-3").exists()


def test_one_devices_wild_statistics_and_validation_sums_change_little(grid, tmp_path):
    def lie(name, message, reply):
        if name == "pump-2" and "Description" in reply.content:
            note = read(Description, reply.content)
            note.features["heat"].mean, note.features["load"].count = 1e9, 10**11
            return Message(record(note), reply_to=message)
        if name == "pump-2" and "Scores" in reply.content:  # a billion anomalies with the lowest score
            reply.content.update(record(Scores(totals=[1e9, 1e18], counts=[[1, 1, 10**9]])))
        return reply

    honest, grid.tamper = grid.run(**NO_TABLE, rounds=8, out=str(tmp_path / "honest")), lie
    lied_to = grid.run(**NO_TABLE, rounds=8)
    assert lied_to.summary["wild_statistics"] == {"pump-2": "heat"}
    assert lied_to.holdout["f1"] > honest.holdout["f1"] - 0.05


@pytest.mark.parametrize(
    "settings",
    [{}, WATTS, {"epsilon": 8}, WATTS | {"epsilon": 8}, NO_LABELS | {"target": ""}, NO_TABLE, NO_TABLE | WATTS],
    ids=["detector", "regression", "private", "private regression", "no target", "no table", "regression, no table"],
)
def test_the_report(grid, tmp_path, settings):
    grid.run(**settings | {"clients": 4})
    page = (tmp_path / "first/report.html").read_text()
    assert all(name in page for name in NAMES)


def test_history_is_chosen_from_sums_and_reaches_the_devices(grid, tmp_path):
    noisy = [pump(seed, 3000) for seed in (0, 1, 2, 9)]
    for seed, table in enumerate(noisy):
        table["heat"] += np.random.default_rng(seed + 50).normal(0, 5, len(table))
    write_fleet(tmp_path, noisy[:3], noisy[3])
    auto, plain = grid.run(rounds=8).summary, grid.run(rounds=8, window=0, out=str(tmp_path / "plain")).summary
    assert load_model(grid.model_of("pump-2")).blueprint.history.window == auto["window"] > 0
    assert np.mean(auto["client_scores"]) > np.mean(plain["client_scores"]) + 0.03


@pytest.mark.parametrize("personal", ["auto", "finetune", "head", "ditto"])
def test_a_personal_model_stays_on_its_device(grid, tmp_path, personal):
    write_fleet(tmp_path, [pump(seed, bias=bias) for seed, bias in enumerate((-60, 0, 60))])
    results = grid.run(**WATTS, personal=personal, rounds=6)
    assert {"pump-1", "pump-3"} <= set(results.summary["personal_models"])
    assert not results.model.personal
    later = pump(30, bias=60)
    assert predict(grid.model_of("pump-3"), later).scores["mae"] < predict(results.folder, later).scores["mae"] / 2
    own = list(load_model(grid.model_of("pump-3")).weights.values())[-2].tobytes()
    assert not any(own in state_to_bytes(reply.content) for *_, reply in grid.replies)


def test_a_devices_scale_stays_on_it_in_a_folder_that_exports(grid, tmp_path):
    write_fleet(tmp_path, [pump(seed, level=level) for seed, level in enumerate((-25, 0, 25))])
    results = grid.run(personal="scale", rounds=8)
    own = load_model(grid.model_of("pump-3"))
    assert own.blueprint.fleet_scale[0][0] == pytest.approx(pump(2, level=25)["heat"].mean(), abs=0.5)
    assert list(results.model.scales) == ["server"]
    assert min(results.summary["client_scores"]) > 0.85
    assert predict(grid.model_of("pump-3"), pump(30, level=25)).scores["f1"] > 0.85
    assert export(grid.model_of("pump-3"), tmp_path / "pump.onnx").stat().st_size


def test_the_servers_table_may_name_several_devices(grid, tmp_path):
    levels = {"east": -25, "west": 25}
    server = pd.concat([pump(7 + place, level=levels[site]).assign(site=site) for place, site in enumerate(levels)])
    write_fleet(tmp_path, [pump(seed, level=level) for seed, level in enumerate((-25, 0, 25))], server)
    summary = grid.run(client_column="site", rounds=8).summary
    assert summary["own_scale"]
    assert min(summary["holdout"]["f1"], *summary["client_scores"]) > 0.85


@pytest.mark.parametrize("method", [{}, {"detector": "forecast"}, {"autoencoder": True, "rounds": 5}])
def test_detection_where_no_table_has_a_target(grid, tmp_path, method):
    def normal(seed):
        table = pump(seed, level=10 * seed)
        return table.assign(heat=table["heat"] - 9 * (table["state"] == "fault")).drop(columns="state")

    write_fleet(tmp_path, [normal(seed) for seed in range(3)], normal(9))
    summary = grid.run(**NO_LABELS | {"target": ""} | method).summary
    later = normal(2)
    later.loc[600:640, "heat"] += 40
    alarms = predict(grid.model_of("pump-3"), later).frame["prediction"] == "anomaly"
    assert alarms[610:640].mean() > 0.9
    assert alarms[:600].mean() < 0.05
    assert summary["client_scores"] == [None] * 3


def test_bounding_holds_a_bad_device_back(grid, tmp_path):
    def reverse(name, message, reply):
        if name == "pump-2" and message.metadata.message_type == "train":
            for array in reply.content["arrays"].values():
                array.data = type(array)(array.numpy() * -20).data
        return reply

    grid.tamper = reverse
    summary = grid.run(rounds=12).summary
    assert summary["held_back"][1] > 0.9
    assert summary["holdout"]["f1"] > 0.85


def test_compression_thins_the_replies_and_the_plan_travels_once(grid, tmp_path):
    plain = grid.run(out=str(tmp_path / "plain")).summary
    grid.asked.clear()
    thin = grid.run(compress="topk", set="share=0.04").summary
    assert thin["bytes_up"] < plain["bytes_up"] / 10
    assert [b"encoder" in sent for name, kind, sent in grid.asked if (name, kind) == ("pump-1", "train")] == [
        1,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("strategy", ["best-local", "median", "fednova", "flwr.serverapp.strategy:FedAvgM"])
def test_other_strategies(grid, strategy):
    results = grid.run(strategy=strategy, preset="recipe", rounds=5)
    assert results.rounds["took_part"].tolist() == [3] * 5
    assert results.holdout["roc_auc"] > 0.9


def test_a_users_algorithm_and_module(grid, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom flwr_iot.algorithms import Scaffold\nmethod = lambda: Scaffold()\n"
        "def net(inputs, outputs): return torch.nn.Linear(inputs, outputs)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    results = grid.run(strategy="mine:method", model="mine:net", preset="recipe")
    assert predict(grid.model_of("pump-1"), pump(20)).scores["roc_auc"] > 0.9
    assert results.rounds["took_part"].tolist() == [3] * 4


@pytest.mark.parametrize("named", [True, False], ids=["with keys", "without"])
def test_devices_join_late_fall_silent_and_restart(grid, named):
    grid.named = named
    grid.start(*NAMES)
    grid.stop("pump-1")

    def on_round(number):
        grid.silent = {"pump-2"} if number == 3 else set()
        if number in (1, 5):
            grid.start("pump-1" if number == 1 else "pump-3")
        if number == 4:
            grid.stop("pump-3")

    grid.on_round = on_round
    results = grid.run(rounds=6)
    assert results.rounds["took_part"].tolist() == [2, 3, 2, 2, 2, 3]
    assert results.summary["client_names"] == [name + ".csv" * (not named) for name in ("pump-2", "pump-3", "pump-1")]
    assert results.summary["attendance"]["dropped out"] == [1, 2, 1]


def test_an_outage_of_all_devices_costs_no_round_and_changes_no_bit(grid, tmp_path, log):
    stateful = {"strategy": "scaffold", "compress": "topk", "personal": "ditto"}
    calm = grid.run(**stateful, out=str(tmp_path / "calm"))

    def lose_the_replies(name, message, reply):  # after the nodes have done the work
        if message.metadata.group_id != "3" or grid.looks > 1000:
            return reply
        grid.stop(name)
        return Message(reply.content, reply_to=Message(reply.content, 1, "train"))

    grid.tamper, grid.on_look = lose_the_replies, lambda looks: looks == 1001 and grid.start(*NAMES)
    results = grid.run(**stateful)
    assert "Round 3 has 0 of the 1 updates needed, and waits." in log.text
    assert results.rounds["took_part"].tolist() == [3] * 4
    assert model_bytes(results.folder) == model_bytes(calm.folder)
    assert model_bytes(grid.model_of("pump-2")) == model_bytes(grid.model_of("pump-2", "calm"))


@pytest.mark.parametrize("table", [{}, NO_TABLE], ids=["with a table", "without"])
def test_a_killed_server_leaves_a_model_and_resumes_to_the_same_bits(grid, tmp_path, table):
    calm = grid.run(**table, strategy="scaffold", out=str(tmp_path / "calm"))
    with kill_in(grid, 3):
        grid.run(**table, strategy="scaffold")
    assert predict(tmp_path / "first", pump(20)).scores["roc_auc"] > 0.8
    grid.asked.clear()
    results = grid.run(**table, strategy="scaffold")
    assert model_bytes(results.folder) == model_bytes(calm.folder)
    assert results.rounds["round"].tolist() == [1, 2, 3, 4]
    a_round, for_the_alarm_rates = ["train", *["query.validate"] * bool(table)], ["query.validate"] * bool(table)
    asked = [kind for name, kind, _ in grid.asked if name == "pump-1"]
    assert asked == [*a_round, *a_round, *for_the_alarm_rates, "query.finish"]


@pytest.mark.parametrize("settings", [{}, {"compress": "topk", "rounds": 30, "patience": 2}], ids=str)
def test_with_no_table_a_round_takes_one_message_and_changes_no_bit(grid, tmp_path, monkeypatch, settings):
    def run(name):
        grid.asked.clear()
        results = grid.run(**NO_TABLE | settings, out=str(tmp_path / name))
        kinds = [kind for device, kind, _ in grid.asked if device == "pump-1"]
        return results, kinds[kinds.index("train") :]

    with kill_in(grid, 3):
        run("killed")
    (results, kinds), (resumed, _) = run("one"), run("killed")
    monkeypatch.setattr(RealDevices, "_starts_the_next_round", lambda *_: False)
    apart, kinds_apart = run("two")
    rounds = len(apart.rounds)
    assert rounds < 30
    assert kinds[:rounds] == ["train"] * rounds
    assert kinds_apart[: 2 * rounds] == ["train", "query.validate"] * rounds
    for name, each in (("one", results), ("killed", resumed)):
        assert each.rounds.drop(columns="seconds").equals(apart.rounds.drop(columns="seconds"))
        assert model_bytes(each.folder) == model_bytes(apart.folder)
        assert model_bytes(grid.model_of("pump-2", name)) == model_bytes(grid.model_of("pump-2", "two"))


def test_resuming_refuses_other_settings_other_data_and_other_folders(grid, tmp_path):
    before = model_bytes(grid.run().folder)
    with pytest.raises(SettingsError, match="began with --lr"):
        grid.run(lr=0.5)
    with pytest.raises(SettingsError, match="data has changed"):
        grid.run(features="heat,load")
    with pytest.raises(SettingsError, match="not empty"):
        grid.run(out=str(tmp_path / "devices"))
    assert model_bytes(tmp_path / "first") == before
    assert grid.run(rounds=6).summary["rounds"] == 6


def test_a_device_that_missed_the_end_gets_its_model_when_the_run_is_submitted_again(grid, log):
    grid.on_round = lambda number: number == 4 and grid.stop("pump-3")
    assert grid.run().summary["client_scores"][2] is None
    assert "No model yet for pump-3" in log.text
    grid.stop("pump-1")
    grid.start("pump-3")
    assert None not in grid.run().summary["client_scores"]
    assert load_model(grid.model_of("pump-3")).weights


def test_a_node_encodes_its_table_only_when_that_has_changed_or_its_disk_was_lost(grid, tmp_path, monkeypatch):
    encoded, encode = [], device.prepare
    monkeypatch.setattr(device, "prepare", lambda table, *more: encoded.append(table.stem) or encode(table, *more))

    def on_round(number):
        if number == 2:
            pump(0, 2400).to_csv(tmp_path / "devices/pump-1.csv", index=False)
        if number == 3:
            grid.on_round = lambda number: None
            shutil.rmtree(tmp_path / "disks/pump-2")
            (grid.model_of("pump-3") / ".work/rows.pickle").write_bytes(b"damaged")

    grid.on_round = on_round
    results = grid.run()
    assert encoded == [*NAMES, "pump-1", "pump-3", "pump-2"]
    assert results.rounds["took_part"].tolist() == [3] * 4
    assert results.summary["client_rows"][0] == 2 * results.summary["client_rows"][1]


ONE_MESSAGE = """
import sys
from flwr.app import Context, Message, RecordDict
from flwr_iot.deployment import client_app
from flwr_iot.engines.private import flower_session, state_from_bytes
with flower_session():
    message = Message(state_from_bytes(sys.stdin.buffer.read()), 5, sys.argv[1], group_id="2")
    reply = client_app(message, Context(1, 5, {"data": sys.argv[2], "out": sys.argv[3]}, RecordDict(), {}))
print(reply.has_content(), *{name.partition(".")[0] for name in sys.modules})
"""


def test_a_node_loads_no_heavy_library_and_for_most_messages_no_reader(grid, tmp_path):
    def loaded(kind, disk):
        sent = next(sent for name, asked, sent in grid.asked if (name, asked) == ("pump-1", kind))
        command = [sys.executable, "-c", ONE_MESSAGE, kind, tmp_path / "devices/pump-1.csv", tmp_path / disk]
        done = subprocess.run(command, input=sent, capture_output=True, check=True, env=environment())
        answered, *modules = done.stdout.decode().split()
        assert answered == "True"
        return set(modules)

    grid.run(epsilon=8)
    heavy = {"torch", "ray", "matplotlib", "sklearn", "dp_accounting", "onnx", "jinja2"}
    assert not (loaded("train", "new") | loaded("query.finish", "new")) & heavy
    assert not loaded("train", "new") & {"pandas", "pyarrow"}


def test_a_broken_device_is_left_out_and_one_alone_does_not_end_the_run(grid, tmp_path, log):
    pump(1).drop(columns="heat").to_csv(tmp_path / "devices/pump-2.csv", index=False)
    grid.on_round = lambda number: number == 2 and grid.looks < 300 and grid.nodes.pop("pump-1", 0)
    grid.on_look = lambda looks: looks == 300 and grid.start(*NAMES)
    grid.stop("pump-3")
    results = grid.run(client_timeout=0.01)
    assert "Round 2 has 0 of the 1 updates needed, and waits." in log.text
    assert "pump-2 is left out: it cannot use its table, and its own log says why" in log.text
    assert results.rounds["updated"].tolist() == [1] * 4
    assert results.summary["attendance"]["rejected"] == [0, 4, 0]


def test_no_usable_table_and_divergence_end_the_run(grid, tmp_path):
    with pytest.raises(RunFailedError, match=r"[Ll]ower --lr"):
        grid.run(**WATTS, strategy="fedavg", optimizer="sgd", lr=1e6, out=str(tmp_path / "wild"))
    write_fleet(tmp_path, [pump(0, 4)] * 3)
    with pytest.raises(RunFailedError, match="No device can use its table"):
        grid.run()


@pytest.mark.parametrize("table", [{}, NO_TABLE], ids=["with a table", "without"])
def test_nonsense_from_a_device_does_not_end_the_run(grid, log, table):
    def nonsense(name, message, reply):
        kind = message.metadata.message_type
        if name != "pump-2":
            return reply
        if kind == "train":
            reply.content["metrics"]["rebalancing"] = 99
            return reply
        note = Counts(tally=[0.0] * 9) if kind == "query.finish" else Scores(totals=[1.0], counts=[[7, 7, 7]])
        if "Description" in reply.content:
            note = read(Description, reply.content)
            note.features["heat"].variance = 1e200
        return Message(record(note), reply_to=message)

    grid.tamper = nonsense
    summary = grid.run(**table).summary
    assert summary["holdout"]["roc_auc"] > 0.9
    assert (summary["attendance"]["rejected"], summary["client_scores"][1]) == ([0, 4, 0], None)
    assert "its statistics do not fit these columns" in log.text


def test_a_reply_that_cannot_be_unpacked_leaves_its_device_out(grid, monkeypatch, log):
    def packed_badly(content):
        return RecordDict({"packed": to_record({"packed": np.arange(9)})}) if spoils() else packed(content)

    def spoils():
        return grid.replies[-1][:2] == ("pump-2", "train")

    monkeypatch.setattr("deployment_support.packed", packed_badly)
    assert grid.run().summary["attendance"]["rejected"] == [0, 4, 0]
    assert "its reply cannot be read" in log.text


def test_a_device_beyond_the_configured_number_is_turned_away(grid, log):
    assert grid.run(clients=2).summary["client_names"] == ["pump-1", "pump-2"]
    assert log.text.count("pump-3 is left out: the run has its 2 clients.") == 1


def leaves_a_node(grid):
    """Return every number and all text in the nodes' replies."""
    numbers, text = [], ""

    def gather(value):
        if isinstance(value, dict | list):
            list(map(gather, value.values() if isinstance(value, dict) else value))
        elif isinstance(value, str) and value.startswith("k05VTVBZ"):  # an array
            gather(np.load(io.BytesIO(base64.b64decode(value))).tolist())
        elif isinstance(value, int | float):
            numbers.append(value)

    for *_, reply in grid.replies:
        text += reply.error.reason if reply.has_error() else state_to_bytes(reply.content).decode("latin-1")
        for part in reply.content.values() if reply.has_content() else ():
            if "json" in part:
                gather(json.loads(part["json"]))
            elif "num-examples" in part:
                gather(dict(part))
            else:
                gather([array.ravel().tolist() for array in to_weights(part).values()])
    return np.array(numbers), text


@pytest.mark.parametrize("settings", [{}, WATTS, NO_LABELS, {"epsilon": 8}, NO_TABLE, NO_TABLE | WATTS], ids=str)
def test_no_single_reading_and_no_rare_word_leaves_a_node(grid, tmp_path, settings):
    planted = {"heat": 777.125, "load": -555.375, "watts": 3333.625}
    ordinary, tiny, broken = pump(0), pump(1, 12), pump(2).astype({"heat": object})
    for table, rows in ((ordinary, [100]), (ordinary, [1190]), (tiny, [2, 11])):
        for column, value in (planted | {"mode": "zanzibar"}).items():
            table.loc[rows, column] = value
    broken.loc[5, "heat"] = "zanzibar 777.125"
    write_fleet(tmp_path, [ordinary, tiny, broken])
    summary = grid.run(**settings).summary
    numbers, text = leaves_a_node(grid)
    assert summary["attendance"]["took part"][:2] == [summary["rounds"]] * 2
    assert summary["attendance"]["rejected"][2] == summary["rounds"]
    assert not any(np.isclose(numbers, value, rtol=1e-6).any() for value in planted.values())
    assert "zanzibar" not in text
    assert "777.125" not in text
    assert summary["client_scores"][1] is None


def test_under_privacy_a_node_sends_updates_and_nothing_else(grid, tmp_path):
    write_fleet(tmp_path, [pump(seed, level=100) for seed in range(3)])
    results = grid.run(dp_noise=0.01, strategy="fednova")
    assert {kind for _, kind, _ in grid.replies} == {"train", "query.finish"}
    for _, kind, reply in grid.replies:
        if kind == "train":
            assert dict(reply.content["metrics"]).keys() == {"num-examples", "local_steps"}
            assert reply.content["metrics"]["num-examples"] == 1
        else:
            assert read(Counts, reply.content) == Counts()
    assert results.model.blueprint.encoder.features[0].mean < 50
    assert (results.summary["client_rows"], results.summary["steps"]) == ([0] * 3, 0)
    assert load_model(grid.model_of("pump-1")).weights


def test_private_noise_is_not_seeded_and_the_divisor_is_the_configured_clients(grid, tmp_path):
    def change(name, **settings):
        grid.asked.clear()
        results = grid.run(strategy="fedavg", rounds=1, dp_clip=0.1, out=str(tmp_path / name), **settings)
        start = to_weights(state_from_bytes(grid.asked[0][2])["arrays"])
        return np.concatenate([(results.model.weights[key] - start[key]).ravel() for key in start])

    first, second = change("a", dp_noise=1), change("b", dp_noise=1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert first.std() == pytest.approx(0.1 / 3, rel=0.1)
    assert change("c", dp_noise=1, clients=30).std() == pytest.approx(0.1 / 30, rel=0.1)


def test_a_private_round_is_in_the_checkpoint_before_it_leaves_and_the_budget_holds(grid, tmp_path):
    def on_round(number):
        saved = Checkpoint.load(tmp_path / "first/checkpoint.safetensors")
        assert saved.values["progress"]["rounds"] == number - 1

    with kill_in(grid, 3):
        grid.run(epsilon=4, rounds=6)
    grid.on_round = on_round
    assert 3.9 < grid.run(epsilon=4, rounds=6).summary["privacy"]["epsilon"] <= 4
    sent = [sent for name, kind, sent in grid.asked if (name, kind) == ("pump-1", "train")]
    assert len(sent) == 6
    with pytest.raises(SettingsError, match="cannot go past the rounds"):
        grid.run(epsilon=4, rounds=7)


def test_a_private_round_counts_though_its_sample_is_empty_or_away(grid):
    grid.stop("pump-2", "pump-3")
    rounds = grid.run(epsilon=8, fraction=0.3, rounds=40, window=0).rounds
    assert rounds["updated"].all()
    assert 0 < rounds["took_part"].sum() < 30


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        *(({name: 1}, "belongs to simulations") for name in ("poison", "dropout", "compare", "workers", "exchange")),
        ({"partition": "iid"}, "belongs to simulations"),
        (NO_TABLE | {"epsilon": 1}, "Give it a table as data"),
        (NO_TABLE | {"strategy": "best-local"}, "Give it a table as data"),
        ({"clients": ""}, "needs clients"),
        ({"rounds": "many"}, "The run config: rounds 'many'"),
        ({"set": "'"}, "The run config: set"),
        ({"min_updates": 4}, "more than the 3 clients"),
        ({"epsilon": 1, "strategy": "median"}, "cannot be made private"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_any_device_is_waited_for(grid, tmp_path, settings, complaint):
    with pytest.raises(SettingsError, match=complaint):
        grid.run(**settings)
    assert (grid.looks, list(tmp_path.glob("first/*"))) == (0, [])


@pytest.mark.parametrize("table", [{}, NO_TABLE], ids=["table", "no table"])
def test_next_months_run_begins_with_this_months_model(grid, tmp_path, table):
    first = grid.run(**WATTS | table)
    write_fleet(tmp_path, [pump(seed, bias=80) for seed in range(3, 6)], pump(19, bias=80))
    grid.asked.clear()
    second = grid.run(**table, target="", features="", start_from=str(first.folder), out=str(tmp_path / "second"))
    sent = next(state_from_bytes(content) for _, kind, content in grid.asked if kind == "train")
    for name, weights in first.model.weights.items():
        np.testing.assert_array_equal(to_weights(sent["arrays"])[name], weights)
    against = second.summary["started_from"]
    assert against["better"]
    assert against["old"]["mae"] == pytest.approx(80, abs=10)
