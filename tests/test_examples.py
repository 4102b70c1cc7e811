"""The examples, and the deployment on a real SuperLink and SuperNodes."""

import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from helpers import NO_TELEMETRY, ROOT, environment, isolated, sensors

from flwr_iot import predict
from flwr_iot.engines.processes import temporary_folder

EXAMPLES = ROOT / "examples"


def last_score(output):
    return float(re.findall(r"on synthetic data: ([\d.]+)", output)[-1])


def flower_home(tmp_path):
    return environment(
        **NO_TELEMETRY,
        FLWR_HOME=str(tmp_path / "flwr"),
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        TMPDIR=str(tmp_path),
    )


@pytest.mark.parametrize("script", ["classic_sklearn.py", "rebalancing_client.py"])
def test_a_script(script, tmp_path):
    assert last_score(isolated([sys.executable, EXAMPLES / script], tmp_path)) > 0.75


def test_the_flwr_run_app(tmp_path):
    app = shutil.copytree(EXAMPLES / "pytorch-best-local", tmp_path / "app")
    with temporary_folder() as short:
        output = isolated(
            ["flwr", "run", app, "--stream", "--federation-config", "num-supernodes=3"],
            tmp_path,
            flower_home(tmp_path) | {"RAY_TMPDIR": str(short)},
        )
    assert "on synthetic data" in output, output
    assert last_score(output) > 0.85


DEPLOY = """
flower-superlink --ssl-ca-certfile cert.pem --ssl-certfile cert.pem --ssl-keyfile key.pem \\
  --port 8000 > link.log 2>&1 &
python -c "
import socket, time
while socket.socket().connect_ex(('127.0.0.1', 8000)): time.sleep(0.2)"
for n in 0 1 2; do
  flower-supernode --root-certificates cert.pem --superlink 127.0.0.1:8000 --port 910$n \\
    --node-config "data='$PWD/nodes/$n.csv'" > node$n.log 2>&1 &
done
flwr run app here --stream --run-config "data='$PWD/server.csv' out='$PWD/deployed'" \\
  --run-config "clients=3 rounds=3 target='watts' strategy='fedavg' local-epochs=20"
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_three_supernodes_over_tls_score_as_the_simulation_does(run, tmp_path):
    frame = sensors(3000)[["heat", "load", "mode", "watts"]]
    (tmp_path / "nodes").mkdir()
    for node in range(3):
        frame[node * 800 : (node + 1) * 800].to_csv(tmp_path / f"nodes/{node}.csv", index=False)
    frame[2400:].to_csv(tmp_path / "server.csv", index=False)
    shutil.copytree(EXAMPLES / "deployment", tmp_path / "app")
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(
        ["openssl", *certificate.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    (tmp_path / "flwr").mkdir()
    (tmp_path / "flwr/config.toml").write_text(
        f'[superlink.here]\naddress = "127.0.0.1:8000"\nroot-certificates = "{tmp_path}/cert.pem"\n'
    )

    output = isolated(["sh", "-c", DEPLOY], tmp_path, flower_home(tmp_path))
    assert (tmp_path / "deployed/summary.json").exists(), output
    summary = json.loads((tmp_path / "deployed/summary.json").read_text())
    assert (summary["client_names"], summary["client_rows"]) == (["0.csv", "1.csv", "2.csv"], [800] * 3)
    assert pd.read_csv(tmp_path / "deployed/rounds.csv")["took_part"].tolist() == [3] * 3
    encoder = json.loads((tmp_path / "deployed/model.json").read_text())["encoder"]
    assert encoder["features"][0]["mean"] == pytest.approx(frame["heat"][:2400].mean())

    settings = {
        "data": tmp_path / "nodes",
        "client_per_file": True,
        "target": "watts",
        "strategy": "fedavg",
        "rounds": 3,
        "local_epochs": 20,
        "engine": "local",
    }
    simulated = pd.Series(
        [predict(run(settings, seed=seed).folder, tmp_path / "server.csv").scores["mae"] for seed in range(8)]
    )
    assert predict(tmp_path / "deployed", tmp_path / "server.csv").scores["mae"] == pytest.approx(
        simulated.mean(), abs=4 * simulated.std()
    )
