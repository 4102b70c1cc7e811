"""Installs each distribution in a new environment, outside the checkout. `make installs` runs the slow ones."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import NO_TELEMETRY, ROOT, environment, isolated, small_fleet

SOURCES = {"flwr-iot": "", "flwr-iot-device": "installs/device", "flwr-iot-strategies": "installs/strategies"}
CONFTEST = """
import light_app, pytest

@pytest.fixture
def messages():
    light_app.identify()
"""
NETWORK = """
from torch import nn

def small(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))
"""
slow = pytest.mark.slow


def call(*command, cwd):
    env = environment(**NO_TELEMETRY, PYTHONPATH="")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def cloned(folder):
    leftovers = shutil.ignore_patterns(".*", "runs", "build", "__pycache__")
    return shutil.copytree(ROOT, folder / "clone", symlinks=True, ignore=leftovers)


def installed(folder, name, way, *more):
    """Return the new environment's folder of commands, and the packages in it."""
    clone, pip = cloned(folder), [folder / "env/bin/python", "-m", "pip"]
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    if way == "git":
        for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-ma"]):
            call("git", *words, cwd=clone)
        wanted = f"git+{clone.as_uri()}" + f"#subdirectory={SOURCES[name]}" * bool(SOURCES[name])
    else:
        call(*pip, "wheel", "--no-deps", clone / SOURCES[name], cwd=folder)
        (wanted,) = folder.glob("*.whl")
    call(*pip, "install", "--no-compile", wanted, *more, cwd=folder)
    shutil.rmtree(clone)
    call(*pip, "check", cwd=folder)
    return folder / "env/bin", {line.split()[0].lower() for line in call(*pip, "list", cwd=folder).splitlines()}


def test_a_device_has_the_whole_products_bounds():
    whole, device = (
        set(tomllib.loads((ROOT / SOURCES[name] / "pyproject.toml").read_text())["project"]["dependencies"])
        for name in ("flwr-iot", "flwr-iot-device")
    )
    assert device < {each.replace("[simulation]", "") for each in whole}


@pytest.mark.parametrize(("way", "flower"), [("git", "flwr==1.25.0"), pytest.param("wheel", "flwr", marks=slow)])
def test_the_strategies_alone(tmp_path, way, flower):
    commands, packages = installed(tmp_path, "flwr-iot-strategies", way, flower, "pytest")
    assert not packages & {"torch", "ray", "numba", "pandas", "scipy"}
    for name in ("strategies/test_strategies.py", "strategies/closing.py", "light_app.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    call(commands / "pytest", "test_strategies.py", "-k", "not batch_norm", cwd=tmp_path)
    errors = call(commands / "python", "light_app.py", cwd=tmp_path).splitlines()[-1].split()
    assert [float(error) < 0.05 for error in errors] == [True] * 4


@slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_device(tmp_path, way):
    from deployment_support import FakeGrid, write_fleet
    from test_deployment import ONE_MESSAGE

    commands, packages = installed(tmp_path, "flwr-iot-device", way)
    assert not [name for name in packages if name in ("torch", "ray") or name.startswith(("nvidia", "cuda"))]
    write_fleet(tmp_path)
    (grid := FakeGrid(tmp_path)).run()
    for _, kind, sent in (each for each in grid.asked if each[0] == "pump-1"):
        command = [commands / "python", "-c", ONE_MESSAGE, kind, "devices/pump-1.csv", "disk"]
        assert subprocess.check_output(command, input=sent, cwd=tmp_path).startswith(b"True")
    assert "F1" in call(commands / "flwr-iot", "predict", "disk/first", "server.csv", "--out", "a.csv", cwd=tmp_path)
    assert "flash" in call(commands / "flwr-iot", "export", "disk/first", "--out", "a.h", cwd=tmp_path)
    refused = subprocess.run([commands / "flwr-iot", "run"], capture_output=True, text=True, cwd=tmp_path)
    assert refused.stderr.splitlines()[-1].endswith("Install the whole of flwr-iot for this.")


@slow
@pytest.mark.parametrize(("way", "more"), [("wheel", ["pandas==2.2.*"]), ("git", [])])
def test_the_whole_product(tmp_path, way, more):
    (torch,) = (line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
    commands, _ = installed(tmp_path, "flwr-iot", way, torch, *more)
    (tmp_path / "project/below").mkdir(parents=True)
    (tmp_path / "project/pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    small_fleet().to_csv(tmp_path / "project/below/fleet.csv", index=False)
    for line in (
        "run --data fleet.csv --target label --client-column device --rounds 3 --out first",
        "export first --out model.h",
        "study uppsala --quick --out study",
        "deploy --server hub --devices a,b --out plant",
    ):
        through_uv = [commands / "uv", "run", "--no-project", "--python", commands / "python", commands / "flwr-iot"]
        call(*through_uv, *line.split(), cwd=tmp_path / "project/below")
    assert all((tmp_path / "project/below" / name / "report.html").exists() for name in ("first", "study"))


def newest_python():
    claimed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    return f"3.{int(re.search(r'<3[.]([0-9]+)', claimed)[1]) - 1}"


@slow
def test_uv_on_the_newest_python(tmp_path):
    """With no constraints, as a user installs it. uv fetches that Python, unless it is on the PATH."""
    uv, clone, commands = Path(sys.executable).with_name("uv"), cloned(tmp_path), tmp_path / "env/bin"
    call(uv, "venv", "--python", newest_python(), "env", cwd=tmp_path)
    call(uv, "pip", "install", "--python", commands / "python", ".", cwd=clone)
    shutil.rmtree(clone)
    small_fleet().to_csv(tmp_path / "fleet.csv", index=False)
    (tmp_path / "network.py").write_text(NETWORK)
    run = "run --data fleet.csv --target label --client-column device --rounds 3"
    for line in (
        f"{run} --engine ray --out first",
        "predict first fleet.csv --out alarms.csv",
        "export first --out first.h",
        "export first --out first.onnx",
        f"{run} --engine local --model network:small --window 0 --out own",
        "export own --out own.onnx",
    ):
        isolated([commands / "flwr-iot", *line.split()], tmp_path, environment(**NO_TELEMETRY, PYTHONPATH=""))
    assert all((tmp_path / name).stat().st_size for name in ("first/report.html", "alarms.csv", "first.h", "own.onnx"))
