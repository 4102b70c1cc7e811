"""The proxy's configuration, and the scripts that start each side. Each finds its files beside itself."""

import shlex

LINK_HOST, LINK_PORT = "127.0.0.1", 8000

NODE_ROUTES = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages", "get-run", "get-fab",
    "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip
"""All of the Fleet API but the routes that register and unregister a node."""

_BEGINNING = """#!/bin/sh
# {purpose}
set -eu
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_HOME="$here/flower"
"""

_SUPERLINK = f"""cd "$here"
exec flower-superlink --host {LINK_HOST} --port {LINK_PORT} --enable-supernode-auth --database flower/state.db \\
  --ssl-ca-certfile ca.pem --ssl-certfile server.pem --ssl-keyfile server.key \\
  --disable-runtime-dependency-installation "$@"
"""

_PROXY = """PATH="$PATH:/usr/sbin"
exec nginx -e stderr -p "$here/" -c nginx.conf "$@"
"""

_REGISTER = """cd "$here/keys"
[ $# -gt 0 ] || set -- *.pub
status=0
for name; do
  flwr supernode register "${name%.pub}.pub" --name "${name%.pub}" || status=1
done
exit $status
"""

_DEVICE = r"""[ -e "${1-}" ] || { echo "Usage: $0 TABLE [flags of flower-supernode], where TABLE exists" >&2; exit 2; }
command -v flower-supernode >/dev/null || { echo "Install flwr-iot, or activate its environment." >&2; exit 2; }
case $1 in /*) table=$1 ;; *) table=$PWD/$1 ;; esac
table=$(printf %s "$table" | sed 's/\\/\\u005C/g; s/"/\\u0022/g')  # as a string of TOML
shift
cd "$here"
trap 'kill "${node-}" 2>/dev/null || :; wait; exit 0' INT TERM HUP
# After a crash, the SuperLink refuses the key for up to a minute, and the SuperNode then exits.
while :; do
  flower-supernode --superlink ADDRESS --root-certificates ca.pem --auth-supernode-private-key key \
    --node-config "data=\"$table\" out=\"models\"" "$@" &
  node=$!
  wait $node || :
  sleep 5 &
  node=$!
  wait $node
done
"""

_NGINX = """# The SuperLink lets anyone who reaches it submit a run, and so run code on the server and on every device.
# This proxy is all that the network reaches, and it passes the routes of a node that has a key, and no other.
daemon off;
pid nginx.pid;
error_log stderr;
worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}

http {{
  access_log off;
  server_tokens off;
  # Nothing is buffered on the disk, but nginx makes these folders anyway.
{folders}

  upstream superlink {{
    server {link} max_fails=0;
    keepalive 32;
    keepalive_timeout 3s;
  }}

  server {{
    listen {listen} ssl;
    ssl_certificate server.pem;
    ssl_certificate_key server.key;
    ssl_protocols TLSv1.2 TLSv1.3;
    client_max_body_size 32m;

    proxy_http_version 1.1;
    proxy_request_buffering off;
    proxy_buffering off;
    proxy_set_header Host {link};
    proxy_set_header Connection "";
    proxy_ssl_verify on;
    proxy_ssl_name localhost;
    proxy_ssl_trusted_certificate ca.pem;

    if ($request_method != POST) {{ return 404; }}
    location / {{ return 404; }}
    # Each match is exact, and the SuperLink gets the path as it is written here, however the client spelled it.
{routes}
  }}
}}
"""


def server_scripts() -> dict[str, str]:
    scripts = {
        "superlink.sh": ("Starts Flower's SuperLink, which listens on this machine alone.", _SUPERLINK),
        "proxy.sh": ("Starts the proxy that the devices connect to.", _PROXY),
        "register.sh": ("Registers the keys of the named devices, or of all, with the SuperLink.", _REGISTER),
        "flwr.sh": ("Runs Flower's command against this SuperLink.", 'exec flwr "$@"\n'),
    }
    return {name: _BEGINNING.format(purpose=purpose) + body for name, (purpose, body) in scripts.items()}


def device_script(address: str) -> str:
    purpose = "Keeps this device's SuperNode running on the table that is given."
    return _BEGINNING.format(purpose=purpose) + _DEVICE.replace("ADDRESS", shlex.quote(address))


def nginx_configuration(listen: str) -> str:
    paths, kinds = [f"/v1/fleet/{route}" for route in NODE_ROUTES], ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    return _NGINX.format(
        listen=listen,
        link=f"{LINK_HOST}:{LINK_PORT}",
        folders="\n".join(f"  {kind}_temp_path .nginx-{kind};" for kind in kinds),
        routes="\n".join(f"    location = {path} {{ proxy_pass https://superlink{path}; }}" for path in paths),
    )
