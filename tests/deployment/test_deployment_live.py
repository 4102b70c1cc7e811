"""A real SuperLink, the proxy and three SuperNodes, as the lines of `flwr-iot deploy` start them.

The test runs this file as a script, in a network that holds loopback alone.
"""

import http.client
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import cli, environment, isolated, model_bytes

PORT, LINK_PORT, ROUNDS = 8443, 8000, 4
SETTINGS = f'target="state" features="heat,load,mode" clients=3 rounds={ROUNDS} client-timeout=25'
BEGAN = time.monotonic()

# A round takes about a second, so the devices hold each one until the test has done what it must do meanwhile.
HOLDING = """
import pathlib, time
from flwr_iot.deployment import node

def held(device, message, context, train=node.train):
    while pathlib.Path({folder!r}, "hold-" + message.metadata.group_id).exists():
        time.sleep(0.1)
    return train(device, message, context)

node.train = held
"""


pytestmark = pytest.mark.skipif(not shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin"), reason="needs nginx")


def simulate_and_deploy(tmp_path, rehearsal):
    from deployment_support import NAMES, write_fleet

    from flwr_iot import Config
    from flwr_iot.simulation import Run

    write_fleet(tmp_path)
    config = Config(
        data=tmp_path / "devices", client_per_file=True, target="state", features="heat,load,mode", rounds=ROUNDS,
        engine="local", compare=False, out=tmp_path / "simulated",
    )  # fmt: skip
    with Run.new(config) as run:  # first, so that no node has to compile the trainer
        simulated = run.finish(report=False)
    (tmp_path / "devices").rename(tmp_path / 'the "devices\'" $tables\\')
    lines = cli("deploy", "--server", "127.0.0.1", "--devices", ",".join(NAMES), "--out", tmp_path / "our plant's $kit")
    (tmp_path / "lines").write_text(lines.stdout)

    # In a user namespace, nginx takes itself for root and has no other user to become.
    proxy_flags = ["-g", "user root;"] * (os.geteuid() != 0)
    path = os.pathsep.join([str(Path(__file__).with_name("impatient")), environment()["PYTHONPATH"]])
    print(
        isolated([sys.executable, __file__, rehearsal.__name__, *proxy_flags], tmp_path, environment(PYTHONPATH=path))
    )
    return simulated


@pytest.mark.slow
def test_a_server_with_no_table_gives_the_simulations_model(tmp_path):
    simulated = simulate_and_deploy(tmp_path, rehearse_with_no_table)
    assert model_bytes(tmp_path / "first") == model_bytes(simulated.folder)


def test_devices_come_and_go_and_the_server_resumes_behind_a_closed_door(tmp_path):
    from deployment_support import NAMES, pump

    from flwr_iot import Results, predict

    simulated = simulate_and_deploy(tmp_path, rehearse)
    results, fresh = Results(tmp_path / "first"), pump(20)
    assert results.rounds["round"].tolist() == list(range(1, ROUNDS + 1))
    assert results.rounds["updated"].all()
    status = results.clients.pivot(index="round", columns="client", values="status")[0]
    assert status[[1, 2, ROUNDS]].tolist() == ["took part", "dropped out", "took part"]
    assert results.summary["client_names"] == list(NAMES)
    assert min(results.summary["client_scores"]) > 0.85
    assert (tmp_path / "first/report.html").exists()
    for folder in (results.folder, tmp_path / "our plant's $kit/devices/pump-1/models/first"):
        theirs = predict(simulated.folder, fresh).scores["f1"]
        assert predict(folder, fresh).scores["f1"] == pytest.approx(theirs, abs=0.05)


class Program:
    def __init__(self, name, command, cwd=None):
        self.log = Path(f"{name}.log").absolute()
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=cwd)

    def says(self, text):
        until(lambda: text in self.log.read_text(), f"{self.log.stem} says {text!r}", self.log)

    def crash(self):
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()


def until(holds, what, log=None):
    deadline = time.monotonic() + 200
    while not holds():
        assert time.monotonic() < deadline, f"Waited in vain until {what}.\n{log.read_text()[-4000:] if log else ''}"
        time.sleep(0.1)
    print(f"{time.monotonic() - BEGAN:5.0f} s: {what}", flush=True)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def status_of(port, path, authority):
    link = http.client.HTTPSConnection("127.0.0.1", port, context=ssl.create_default_context(cafile=authority))
    link.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    return link.getresponse().status


def a_stranger_is_refused(server):
    """It has the authority's certificate, and no key that is registered."""
    from flwr_iot.deployment.keys import device_keys

    home, authority = Path("stranger").absolute(), server / "ca.pem"
    home.mkdir()
    (home / "key.pub").write_bytes(device_keys()[1])
    (home / "config.toml").write_text((server / "flower/config.toml").read_text().replace(f":{LINK_PORT}", f":{PORT}"))
    quiet = f"FLWR_HOME={home}", "FLWR_TELEMETRY_ENABLED=0", "FLWR_DISABLE_UPDATE_CHECK=1"
    for command in (
        ["flwr", "run", server / "app"],
        ["flwr", "supernode", "register", home / "key.pub"],
        ["flower-supernode", "--superlink", f"127.0.0.1:{PORT}", "--root-certificates", authority, "--port", "9200"],
    ):
        stranger = Program("stranger", ["env", *quiet, *command])
        assert stranger.process.wait(100)
        assert re.search("404|Not Found", stranger.log.read_text()), stranger.log.read_text()

    for route in ("control/start-run", "control/register-node", "fleet/register-node", "runtime/acquire-task"):
        assert status_of(LINK_PORT, f"/v1/{route}", authority) != 404, route
        for way in ("/v1/", "//v1/", "/v1/fleet/../", "/v1/fleet/get-run/../../", "/v1/fleet/get-run%2f%2e%2e%2f..%2f"):
            assert status_of(PORT, way + route, authority) == 404, way + route
    # These reach the SuperLink as the route of a node, which wants a key.
    for path in ("/v1/fleet/get-run", "/v1/control/start-run/../../fleet/get-run", "/v1/fleet/get-run?/../../control"):
        assert status_of(PORT, path, authority) == 401, path
    listeners = {each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
    assert listeners == {"127.0.0.1"}


def printed_lines():
    """Return the commands that start the server and submit a run, and a function that starts a device."""
    lines = [shlex.split(line) for line in Path("lines").read_text().splitlines() if line.startswith("  ")]
    start_server, *start_devices, submit = lines

    def start_device(place):
        script, folder = start_devices[place][0], Path(start_server[0]).parents[1] / "devices"
        table = next(Path.cwd().glob(f"*tables*/{Path(script).parent}.csv"))
        return Program(f"device-{place}", [script, table, "--port", str(9100 + place)], folder)

    return start_server, submit, start_device


def rehearse_with_no_table(proxy_flags):
    start_server, submit, start_device = printed_lines()
    submit[-1] = f'out="{Path.cwd()}/first" {SETTINGS.replace("client-timeout=25", "client-timeout=140")}'
    Program("link", start_server + proxy_flags)
    run, _ = Program("run", submit), list(map(start_device, range(3)))
    for line in (*(f"Round {number} of" for number in range(1, ROUNDS + 1)), "Finished with"):
        run.says(line)


def rehearse(proxy_flags):
    start_server, submit, start_device = printed_lines()
    server, here = Path(start_server[0]).parent, Path.cwd()
    submit[-1] = f'data="{here}/server.csv" out="{here}/first" {SETTINGS}'

    def rounds_done():
        return len((here / "first/rounds.csv").read_text().splitlines()) - 1

    with (server / "app/app.py").open("a") as app:
        app.write(HOLDING.format(folder=str(here)))
    holds = {number: here / f"hold-{number}" for number in (2, 3, 4)}
    for hold in holds.values():
        hold.touch()

    link = Program("link", start_server + proxy_flags)
    link.says("The server is ready.")
    run, devices = Program("run", submit), list(map(start_device, range(3)))
    run.says("Round 1 of")

    devices[0].crash()
    holds[2].unlink()
    with ThreadPoolExecutor(1) as meanwhile:  # the round is waiting for the device that crashed
        refused = meanwhile.submit(a_stranger_is_refused, server)
        mistake = Program("mistake", [*submit[:-1], submit[-1].replace('"state"', '"stat"')])
        run.says("Round 2 of")
        for device in devices[1:]:
            device.stop()
        mistake.says("has no column 'stat'")
        assert mistake.process.wait(100) == 1
        refused.result()
    run.says("has 0 of the 1 updates needed, and waits.")
    assert rounds_done() == 2
    devices = list(map(start_device, range(3)))
    for device in devices:
        device.says("SuperNode ID")  # the one that crashed tries until the SuperLink has seen that it went
    holds[3].unlink()
    run.says("Round 3 of")

    link.crash()
    run.crash()
    holds[4].unlink()
    assert (here / "first/model.json").exists()
    until(lambda: not listens(LINK_PORT) and not listens(PORT), "the server is gone")
    link = Program("link-again", start_server + proxy_flags)
    # A node that was fetching a message of the killed run waits until the SuperLink has given that run up.
    run = Program("run-again", [*submit[:-1], submit[-1].replace("client-timeout=25", "client-timeout=140")])
    run.says("Resuming after round")
    run.says("Finished with")
    assert run.process.wait(100) == 0
    assert not any("Traceback" in Path(f"{name}.log").read_text() for name in ("mistake", "run", "run-again"))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2:])
