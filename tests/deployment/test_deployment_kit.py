"""What `flwr-iot deploy` writes."""

import os
import re
import shutil
import stat
import tomllib
from pathlib import Path

import flwr
import pytest
from cryptography import x509
from helpers import ROOT, environment, isolated

from flwr_iot import SettingsError
from flwr_iot.deployment.kit import write_kit
from flwr_iot.deployment.run_config import app_files, read_run_config
from flwr_iot.deployment.scripts import NODE_ROUTES


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_owner_reads_it_and_a_device_gets_no_secret_but_its_own(tmp_path):
    write_kit("hub.example.com", 8443, ["a", "b"], out := tmp_path / "plant")
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (out, *out.rglob("*")))
    secrets = {str(path.relative_to(out)) for path, content in contents(out).items() if b"PRIVATE KEY" in content}
    assert secrets == {"server/server.key", "devices/a/key", "devices/b/key"}
    assert (out / "devices/a/key").read_bytes() != (out / "devices/b/key").read_bytes()
    for script in out.rglob("*.sh"):
        assert "FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1" in script.read_text()
    assert "--host 127.0.0.1 --port 8000 --enable-supernode-auth" in (out / "server/superlink.sh").read_text()


@pytest.mark.parametrize(
    ("host", "address", "listen"),
    [
        ("Hub.example.com", "hub.example.com:443", "443"),
        ("192.0.2.7", "192.0.2.7:443", "443"),
        ("2001:db8::7", "'[2001:db8::7]:443'", "[::]:443"),
        ("localhost", "localhost:443", "127.0.0.1:443"),
    ],
)
def test_the_servers_name(tmp_path, host, address, listen):
    write_kit(host, 443, ["a"], tmp_path)
    server, authority = (
        x509.load_pem_x509_certificate((tmp_path / f"server/{n}.pem").read_bytes()) for n in ("server", "ca")
    )
    server.verify_directly_issued_by(authority)
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(name.value) for name in names} == {host.lower(), "127.0.0.1", "localhost"}
    assert f"--superlink {address} " in (tmp_path / "devices/a/start.sh").read_text()
    assert f"listen {listen} ssl;" in (tmp_path / "server/nginx.conf").read_text()


@pytest.mark.parametrize(
    ("host", "port", "devices"),
    [
        *(
            (host, 8443, ["a"])
            for host in ("", "hub:8443", "hub; id", "$(id)", "a\nb", "0.0.0.0", "10.0.0.256", "::1%$x")
        ),
        *(("hub", 8443, names) for names in ([], ["../a"], ["-a"], ["a b"], ["$(id)"], ["a\n"], ["a", "A"], ["a.pub"])),
        ("hub", 8000, ["a"]),
    ],
    ids=repr,
)
def test_bad_input_writes_nothing(tmp_path, host, port, devices):
    with pytest.raises(SettingsError):
        write_kit(host, port, devices, tmp_path / "plant")
    assert not list(tmp_path.iterdir())


def test_devices_are_added_and_nothing_is_replaced(tmp_path):
    write_kit("hub", 8443, ["a"], tmp_path)
    before = contents(tmp_path)
    lines = write_kit("hub", 8443, ["b"], tmp_path)
    assert before.items() < contents(tmp_path).items()
    assert "register.sh b\n" in lines
    assert "clients=2" in lines
    for host, name, out in (("hub", "a", tmp_path), ("other", "c", tmp_path), ("hub", "c", tmp_path / "devices")):
        with pytest.raises(SettingsError):
            write_kit(host, 8443, [name], out)


A_SERVERS_DAY = """
server/start.sh "$@" >start.log 2>&1 &
start=$!
trap 'kill $start' EXIT
server/flwr.sh run server/app --stream >run.log 2>&1 &
run=$!
until grep -q "is ready" start.log; do kill -0 $start || exit; sleep 0.2; done
server/withdraw.sh a
server/withdraw.sh a || echo "again: $?"
server/flwr.sh supernode list --format json
wait $run || echo "run: $?"
trap - EXIT
kill $start
wait $start
"""


@pytest.mark.skipif(not shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin"), reason="needs nginx")
def test_one_script_starts_the_server_a_failed_run_fails_and_a_key_is_withdrawn_by_name(tmp_path):
    write_kit("localhost", 8443, ["a", "b"], out := tmp_path / "our plant's $kit")
    as_root = ["-g", "user root;"] * (os.geteuid() != 0)  # in a user namespace, nginx has no other user to become
    said = isolated(["sh", "-c", A_SERVERS_DAY, "sh", *as_root], out, environment())
    assert "run: 1" in said
    assert re.search("The run failed: .*did not complete", (out / "run.log").read_text(), re.DOTALL)
    assert re.findall(r'"status": "(\w+)"', said) == ["unregistered", "registered"]
    assert "again: 2" in said
    assert [key.name for key in out.glob("server/keys/*.pub")] == ["b.pub"]

    with pytest.raises(SettingsError, match="withdrawn"):
        write_kit("localhost", 8443, ["a"], out)
    shutil.rmtree(out / "devices/a")
    assert "clients=2" in write_kit("localhost", 8443, ["a"], out)


def test_the_proxy_passes_every_route_of_a_node_that_has_a_key():
    client = (Path(flwr.__file__).parent / "supernode/fleet_http_client.py").read_text()
    assert set(re.findall(r'"/v1/fleet/([\w-]+)"', client)) == {*NODE_ROUTES, "register-node", "unregister-node"}


def test_the_example_is_the_app_that_deploy_writes_and_takes_the_first_releases_settings():
    files = app_files()
    assert {name: (ROOT / "examples/deployment" / name).read_text() for name in files} == files
    declared = tomllib.loads(files["pyproject.toml"])["tool"]["flwr"]["app"]["config"]
    given = {
        "data": "t.csv",
        "out": "o",
        "clients": 3,
        "target": "y",
        "features": "a,b",
        "local-epochs": 2,
        "rounds": 3,
    }
    assert declared.keys() >= given.keys()
    config = read_run_config(declared | given)
    assert (config.features, config.local_epochs, config.client_timeout) == (("a", "b"), 2, 600)
