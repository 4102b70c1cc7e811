import asyncio
import json
import logging
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from helpers import (
    COMMAND,
    FLEET,
    NO_TELEMETRY,
    ROOT,
    SMALL,
    cli,
    environment,
    flags,
    isolated,
    model_bytes,
    small_fleet,
)

from flwr_iot import RunFailedError
from flwr_iot.engines import Nodes, grid, open_grid, open_pool, ray_start, run_app
from flwr_iot.engines.processes import temporary_folder
from flwr_iot.engines.ray_start import private_ray
from flwr_iot.engines.sharing import balance, ends_sooner_together
from flwr_iot.server import couriers

HARD = {"partition": "hetero", "clients": 7, "fraction": 0.8, "rebalance": "smote", "mods": ("plugs:counting",)}


@pytest.mark.parametrize(
    "more", [{"strategy": "best-local"}, {"model": "plugs:normalised", "strategy": "median"}], ids=["fused", "torch"]
)
def test_engines_and_worker_counts_give_the_same_bytes_and_leave_no_process(run, more):
    before = set(psutil.Process().children(recursive=True))
    places = [("local", None), ("ray", 2), ("flower", 2), *([("ray", 1)] if "model" not in more else [])]
    assert (
        len({model_bytes(run(**HARD, **more, engine=engine, workers=workers).folder) for engine, workers in places})
        == 1
    )
    assert set(psutil.Process().children(recursive=True)) <= before


COHORTS = [
    {"strategy": "scaffold", "preset": "recipe", "compress": "topk", "poison": 0.3, "attack": "alie", "dropout": 0.2},
    {"strategy": "best-local", "top_k": 2, "rebalance": "smote"},
    {"strategy": "krum", "personal": "ditto", "compare": True},
    {"epsilon": 8, "personal": "head"},
    {"unsupervised": True},
    {"strategy": "plugs:drawing_rule"},
    {"strategy": "plugs:Noisy"},
]


def test_cohorts_and_messages_give_the_same_run_on_any_number_of_workers(run):
    def outcome(**more):
        results = run(partition="quantity", clients=7, fraction=0.8, **more)
        logs = results.rounds.drop(columns="seconds").to_csv(), results.clients.to_csv()
        return (
            [path.read_bytes() for path in sorted(results.folder.glob("[mp]*.safetensors"))],
            logs,
            results.summary["comparison"],
        )

    expected = [outcome(**changes) for changes in COHORTS]
    assert [outcome(**changes, mods="plugs:idle") for changes in COHORTS] == expected
    with temporary_folder() as folder, private_ray(3, folder):
        assert [
            outcome(**changes, engine="ray", workers=2 + index % 2) for index, changes in enumerate(COHORTS)
        ] == expected
    assert outcome(**COHORTS[0], engine="flower") == expected[0]


def test_a_killed_worker_loses_no_client_state(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DEATH_MARKER", str(tmp_path / "died"))
    survived = run(engine="ray", strategy="plugs:MortalScaffold")
    assert (tmp_path / "died").exists()
    assert model_bytes(survived.folder) == model_bytes(run(strategy="scaffold").folder)


@pytest.mark.parametrize("classic", [False, True])
def test_an_app_that_waits_for_nodes_that_do_not_exist_is_stopped(classic, monkeypatch):
    from flwr.app import ArrayRecord
    from flwr.server import ServerAppComponents
    from flwr.server import strategy as older
    from flwr.serverapp import ServerApp, strategy

    monkeypatch.setattr(grid, "_FUTILE_LOOKS", 1)
    monkeypatch.setattr(grid, "_FUTILE_SECONDS", 0.5)
    server = ServerApp()
    server.main()(lambda nodes, _: strategy.FedAvg(min_available_nodes=5).start(nodes, ArrayRecord()))
    if classic:
        waiting = older.FedAvg(min_available_clients=5, initial_parameters=ndarrays_to_parameters([]))
        server = ServerApp(server_fn=lambda _: ServerAppComponents(strategy=waiting))
    with pytest.raises(RunFailedError, match="more nodes than the 2"):
        run_app(server, ClientApp(), 2, engine="local")


def test_chunks_change_no_bit_and_a_users_ray_is_left_running(run, monkeypatch):
    import ray

    expected = model_bytes(run(**HARD).folder)
    monkeypatch.setattr(grid, "_LARGEST_CHUNK", 1)
    with temporary_folder() as folder, private_ray(2, folder):
        assert model_bytes(run(**HARD, engine="ray").folder) == expected
        assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_a_killed_worker_is_restarted_with_the_same_bytes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DEATH_MARKER", str(tmp_path / "died"))
    survived = run(engine="ray", mods="plugs:counting,plugs:dies_once")
    assert (tmp_path / "died").exists()
    assert model_bytes(survived.folder) == model_bytes(run(mods="plugs:counting").folder)


@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_a_client_that_hangs_ends_the_run(run, engine):
    with pytest.raises(RunFailedError, match="gave no reply within 1 s"):
        run(engine=engine, mods="plugs:hangs", client_timeout=1)


def test_two_runs_at_once(run, table, tmp_path):
    expected = model_bytes(run().folder)

    def one(_):
        return cli("run", *flags(SMALL | {"data": table, "engine": "ray", "workers": 1}), cwd=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert [done.stderr for done in pool.map(one, range(2))] == ["", ""]  # and none of Ray's noise
    first, second = (tmp_path / "runs").iterdir()
    assert model_bytes(first) == model_bytes(second) == expected


def test_a_third_party_app_runs_as_on_flowers_own_engine():
    results = [
        json.loads(re.search("RESULT (.*)", isolated([sys.executable, ROOT / "tests/third_party.py", engine]))[1])
        for engine in ("stock", "ray", "local")
    ]
    assert results == [pytest.approx([2 * (1 + 4 + 9) / 6 * (1 + 2 + 3), 3])] * 3


def test_the_grid_returns_what_arrives_in_time(messages):
    app = ClientApp()

    @app.train()
    def train(message, context):
        time.sleep(30 * context.node_id)
        return Message(RecordDict(), reply_to=message)

    nodes = Nodes(lambda _: app, dict.fromkeys(range(2), 1), 2)
    with open_pool("ray", 2, 2) as pool, open_grid("ray", pool, nodes, [[0], [1]], [tuple] * 2, 2) as ours:
        replies = ours.send_and_receive([Message(RecordDict(), node, "train") for node in (1, 0)], timeout=3)
        assert [reply.metadata.src_node_id for reply in replies] == [0]
        ids = ours.push_messages([Message(RecordDict(), 0, "train")])
        while not (pulled := ours.pull_messages(ids)):
            time.sleep(0.01)
        assert ([reply.metadata.reply_to_message_id for reply in pulled], ours.pull_messages(ids)) == (ids, [])


def test_a_workers_warning_shows_while_it_works_and_once_for_all_workers(caplog, tmp_path):
    def work(flag):
        logging.getLogger("flwr_iot.clients").warning("Compiling, %s.", "slowly")
        while not flag.exists():
            time.sleep(0.05)

    with open_pool("ray", 2, 2) as pool:
        calls, deadline = [pool.call(worker, work, tmp_path / "seen") for worker in range(2)], time.monotonic() + 120
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.05)
        meanwhile = list(caplog.messages)
        (tmp_path / "seen").touch()
        pool.results(calls)
    assert meanwhile == caplog.messages == ["Compiling, slowly."]


def test_workers_keep_to_the_cores_and_memory_allowed(monkeypatch):
    monkeypatch.setattr(ray_start, "memory_limit", lambda: 1 << 30)
    assert ray_start.usable_workers() == 1
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import flwr_iot.engines.ray_start as p"
    )
    assert subprocess.check_output([sys.executable, "-c", f"{script}; print(p.usable_workers())"]) == b"1\n"


def test_in_a_notebooks_event_loop_off_the_main_thread(run):
    async def cell():
        return run(engine="ray", workers=1)

    with ThreadPoolExecutor(1) as pool:
        assert model_bytes(pool.submit(asyncio.run, cell()).result().folder) == model_bytes(run().folder)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "local"])
def test_a_cluster_that_is_not_there(run, address):
    with pytest.raises(RunFailedError, match="Cannot join"):
        run(engine="ray", ray_address=address)


def test_work_is_balanced_by_load():
    assert balance({0: 1, 1: 9, 2: 4, 3: 4}, 2) == [[1], [2, 3, 0]]


@pytest.mark.parametrize(
    ("sizes", "workers", "sooner"),
    [([5] * 5, 2, True), ([5] * 20, 16, True), ([5] * 6, 2, False), ([5] * 3, 4, False), ([90, 40, 35, 35], 2, False)],
)
def test_threads_are_for_a_few_alike_clients_that_do_not_share_out_evenly(sizes, workers, sooner):
    loads = {client: 1000 * size for client, size in enumerate(sizes)}
    assert ends_sooner_together(balance(loads, workers), loads) == sooner


def test_threads_change_no_bit(run, monkeypatch):
    cases = [
        {"strategy": "fedavg", "rebalance": "smote", "dropout": 0.6, "rounds": 6},
        {"strategy": "best-local", "local_epochs": 20},
        {"strategy": "recipe", "local_epochs": 1, "patience": 1, "rounds": 30},
        {"strategy": "scaffold"},
    ]

    def outcome(**more):
        results = run(clients=5, **more)
        return model_bytes(results.folder), results.rounds.drop(columns="seconds").to_csv(), results.clients.to_csv()

    expected, calls, collect = [outcome(**case) for case in cases], [], couriers.Cohorts._start

    def noted(courier, worker, call, share):
        calls.append(share.together)
        return collect(courier, worker, call, share)

    monkeypatch.setattr("flwr_iot.engines.sharing._COST_OF_THREADS", 0)
    monkeypatch.setattr(couriers.Cohorts, "_start", noted)
    monkeypatch.setattr("flwr_iot.engines.ray_pool.usable_workers", lambda: 2)
    assert [outcome(**case, engine="ray", workers=2) for case in cases] == expected
    assert any(calls)


def test_workers_that_keep_their_own_devices_change_no_bit(run):
    frame = (
        small_fleet(5, 700)
        .sample(frac=1, random_state=0)
        .assign(mode=lambda frame: np.where(frame.index % 3, "a", "b"))
    )
    cases = [
        {"compare": True}, {"target": "current", "split": "client", "compare": True},
        {"unsupervised": True, "rounds": 1},
        {"strategy": "best-local", "window": 5}, {"epsilon": 8}, {"strategy": "scaffold", "mods": "plugs:counting"},
    ]  # fmt: skip

    def outcome(**more):
        folder = run(FLEET, data=frame, **more).folder
        return [(folder / name).read_bytes() for name in ("model.safetensors", "model.json", "holdout.csv")]

    with temporary_folder() as folder, private_ray(2, folder, agents=False):
        assert [outcome(**case, engine="ray", workers=2) for case in cases] == [outcome(**case) for case in cases]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("engine", ["ray", "flower", "local"])
def test_nothing_listens_or_calls_beyond_loopback(table, tmp_path, engine):
    """Ray and Flower are imported first, as in a notebook, with none of their switches set."""
    settings = SMALL | {"data": str(table), "engine": engine, "out": str(tmp_path / "run")}
    script = f"""
import os, ray, flwr, flwr_iot
def check(row):
    from ray._private.authentication.authentication_utils import is_token_auth_enabled
    assert is_token_auth_enabled() or {engine != "ray"}
flwr_iot.simulate(flwr_iot.Config(**{settings!r}), check)
assert "RAY_AUTH_TOKEN" not in os.environ and not ray.is_initialized()
"""
    bare = {name: value for name, value in environment().items() if not name.startswith(("RAY_", "FLWR_"))}
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg,listen",
        "-o",
        tmp_path / "trace",
    ]
    isolated([*trace, sys.executable, "-c", script], env=bare)
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    addresses = {address for line in calls for address in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, [line for line in calls if "127.0.0.1" not in line][
        :5
    ]
    assert not [line for line in calls if "htons(53)" in line]
    assert calls or engine == "local"


def test_a_cluster_of_two_nodes_that_see_none_of_our_files(run, table, tmp_path):
    """To the nodes, the folder with the table and the user's code is empty."""
    (project := tmp_path / "project").mkdir()
    for path in (ROOT / "tests/plugs.py", table):
        shutil.copy(path, project)
    (project / "where.py").write_text(
        "import flwr_iot, os, ray\n"
        "def mod(message, context, call_next):\n"
        f"    assert 'runtime_resources' in flwr_iot.__file__ and not os.listdir({str(project)!r})\n"
        f"    open({str(tmp_path)!r} + '/node-' + ray.get_runtime_context().get_node_id(), 'w').close()\n"
        "    return call_next(message, context)\n"
    )
    remote = {
        "data": table.name,
        "engine": "ray",
        "ray_address": "127.0.0.1:6400",
        "out": "run",
        "mods": ("plugs:counting", "where:mod"),
    }
    start = "ray start --num-cpus 1 --object-store-memory 100000000 {}"
    node = f"unshare -m sh -c 'cd / && mount -t tmpfs none {project} && {start}'"
    with temporary_folder() as folder:
        script = " && ".join(
            [
                node.format(f"--head --port 6400 --include-dashboard false --temp-dir {folder}"),
                node.format("--address 127.0.0.1:6400"),
                '"$@"',
            ]
        )
        env = environment(**NO_TELEMETRY, PYTHONPATH="")
        isolated(["sh", "-c", script, "sh", *COMMAND, "run", *flags(SMALL | HARD | remote)], project, env)
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert model_bytes(project / "run") == model_bytes(run(**HARD).folder)
