"""`flwr-iot deploy`: writes all that a server and its devices need to run behind a closed door."""

import ipaddress
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w

from ..errors import SettingsError, require
from ..store.folder import refuse_unwritable
from .keys import device_keys, server_certificates
from .run_config import app_files
from .scripts import LINK_HOST, LINK_PORT, device_script, nginx_configuration, server_scripts

_HOST_NAME = re.compile(r"(?!-)[a-z0-9-]{1,63}(?<!-)(\.(?!-)[a-z0-9-]{1,63}(?<!-))*")
_DEVICE_NAME = re.compile(r"\w[\w.-]{0,59}(?<!\.pub)")
_ADDRESS_FILE = "address"


def _addresses(host: str, port: int) -> tuple[str, str]:
    """Return where the devices connect to, and where the proxy listens."""
    require(port != LINK_PORT, f"Port {LINK_PORT} is the SuperLink's own. Choose another --port for the devices.")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        named = _HOST_NAME.fullmatch(host) and not host.rpartition(".")[2].isdecimal()
        require(named, f"--server {host!r} is neither a host name nor an IP address. To set the port, use --port.")
        return f"{host}:{port}", f"{LINK_HOST}:{port}" if host == "localhost" else str(port)
    require(not address.is_unspecified and "%" not in host, f"A device cannot connect to --server {host!r}.")
    connect, anywhere = (f"[{address}]:{port}", f"[::]:{port}") if address.version == 6 else (f"{host}:{port}", port)
    return connect, connect if address.is_loopback else str(anywhere)


def _check_names(devices: Sequence[str], taken: set[str]) -> None:
    require(devices, "Name at least one device with --devices.")
    for name in devices:
        require(
            _DEVICE_NAME.fullmatch(name),
            f"{name!r} cannot name a device's folder. Use up to 60 letters, digits, points, hyphens and underscores.",
        )
        require(
            name.casefold() not in taken,
            f"There is already a device {name!r}. Choose another name, or withdraw its key first.",
        )
        taken.add(name.casefold())


def _write(out: Path, files: Mapping[str, bytes | str]) -> None:
    """Nobody else may read any of it, from the first byte on."""
    for name, content in files.items():
        for folder in reversed(Path(name).parents):
            (out / folder).mkdir(0o700, parents=True, exist_ok=True)
        mode = 0o700 if name.endswith(".sh") else 0o600
        with os.fdopen(os.open(out / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def _server_files(folder: Path, host: str, address: str, listen: str) -> dict[str, bytes | str]:
    certificates = server_certificates([host, LINK_HOST, "localhost"])
    link = {"address": f"{LINK_HOST}:{LINK_PORT}", "root-certificates": str(folder / "ca.pem")}
    return {
        **dict(zip(("ca.pem", "server.pem", "server.key"), certificates, strict=True)),
        **server_scripts(),
        **{f"app/{name}": content for name, content in app_files().items()},
        "nginx.conf": nginx_configuration(listen),
        "flower/config.toml": tomli_w.dumps({"superlink": {"default": "here", "here": link}}),
        _ADDRESS_FILE: address,
    }


def write_kit(host: str, port: int, devices: Sequence[str], out: Path) -> str:
    """Write a new deployment's folder, or add devices to one. Return the lines that start it."""
    host, out = host.strip().lower(), out.expanduser().absolute()
    (address, listen), server = _addresses(host, port), out / "server"
    _check_names(devices, {key.stem.casefold() for key in server.glob("keys/*.pub")})
    for folder in (out / "devices" / name for name in devices):
        require(not folder.exists(), f"{folder} is left from a withdrawn key. Move it away to make a new one.")
    if adding := (server / _ADDRESS_FILE).is_file():
        before = (server / _ADDRESS_FILE).read_text().strip()
        require(before == address, f"{out} was made for the server {before}. Choose another --out for {address}.")
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise SettingsError(f"{out} holds other files. Give --out a new or empty folder, or an earlier deployment.")
    else:
        refuse_unwritable(out)
        _write(out, {f"server/{name}": each for name, each in _server_files(server, host, address, listen).items()})
    shared = {"ca.pem": (server / "ca.pem").read_bytes(), "start.sh": device_script(address).encode()}
    for name in devices:
        private, public = device_keys()
        own = {f"devices/{name}/{file}": content for file, content in (shared | {"key": private}).items()}
        _write(out, own | {f"server/keys/{name}.pub": public})
    return _instructions(out, address, devices, adding)


def _instructions(out: Path, address: str, devices: Sequence[str], adding: bool) -> str:
    def line(program: str, *words: object) -> str:
        return "  " + shlex.join([str(out / program), *map(str, words)])

    settings = f'target="TARGET" clients={len(list(out.glob("server/keys/*.pub")))}'
    start = ["On the server, leave this running. It starts the SuperLink and nginx:", line("server/start.sh")]
    register = ["On the server, register the new keys:", line("server/register.sh", *devices)]
    return "\n".join([
        *(register if adding else start),
        f"Move each folder of {out / 'devices'} to its device, which must be able to reach {address}.",
        "Start it there, with the path of the device's table:",
        *(f"  {shlex.quote(f'{name}/start.sh')} /data/readings.csv" for name in devices),
        "On the server, submit a run. To resume it later, use the same line:",
        line("server/flwr.sh", "run", out / "server/app", "--stream", "--run-config", f'{settings} out="/runs/first"'),
    ])  # fmt: skip
