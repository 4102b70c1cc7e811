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
exec nginx -p "$here/" -c nginx.conf "$@"
"""

_START = """for program in flower-superlink nginx; do
  PATH="$PATH:/usr/sbin" command -v $program >/dev/null || { echo "Cannot find $program on the PATH." >&2; exit 2; }
done
trap 'exit 0' INT TERM HUP
trap 'kill ${link-} ${proxy-} ${register-} 2>/dev/null || :; wait' EXIT
"$here/superlink.sh" &
link=$!
"$here/proxy.sh" "$@" &
proxy=$!
"$here/register.sh" &
register=$!
while kill -0 $link 2>/dev/null && kill -0 $proxy 2>/dev/null; do
  if [ "$register" ] && ! kill -0 $register 2>/dev/null; then
    wait $register && echo "The server is ready." || echo "Not every key is registered. Try register.sh again." >&2
    register=
  fi
  sleep 1
done
echo "The SuperLink or the proxy has stopped, so the other stops too." >&2
exit 1
"""

_WAIT = """unset FORCE_COLOR  # which would colour the JSON that is read here
# Waits for the SuperLink, and leaves its list of nodes in $nodes.
wait_for_superlink() {
  deadline=$(($(date +%s) + 120))
  while nodes=$(flwr supernode list --format json); do
    case $nodes in *'"success": true'*) return ;; esac
    [ "$(date +%s)" -lt $deadline ] || break
    [ "${told-}" ] || echo "Waiting for the SuperLink, which start.sh starts." >&2
    told=yes
    sleep 1
  done
  echo "Cannot reach the SuperLink. $nodes" >&2
  exit 1
}
"""

# Flower's command does not list the nodes' names, so each node's id is kept beside its key.
_REGISTER = r"""cd "$here/keys"
[ $# -gt 0 ] || for key in *.pub; do [ ! -e "$key" ] || set -- "$@" "$key"; done
for name; do
  [ -f "${name%.pub}.pub" ] || { echo "There is no device $name in $here/keys." >&2; exit 2; }
done
wait_for_superlink
status=0
for name; do
  name=${name%.pub}
  [ ! -s "$name.id" ] || case $nodes in *"\"$(cat "$name.id")\""*) continue ;; esac
  answer=$(flwr supernode register "$name.pub" --name "$name" --format json) || :
  id=$(printf '%s\n' "$answer" | sed -n 's/.*"node-id": \([0-9][0-9]*\).*/\1/p')
  if [ "$id" ]; then
    (umask 077 && echo "$id" >"$name.id")
    echo "Registered $name as node $id."
  else
    printf 'Cannot register %s: %s\n' "$name" "$answer" >&2
    status=1
  fi
done
exit $status
"""

_WITHDRAW = """[ $# -gt 0 ] || { echo "Usage: $0 DEVICE..." >&2; exit 2; }
"$here/register.sh" "$@" >/dev/null  # so that each has an id, which this SuperLink knows
cd "$here/keys"
for name; do
  name=${name%.pub}
  flwr supernode unregister "$(cat "$name.id")"
  rm "$name.pub" "$name.id"
  echo "Withdrew the key of $name."
done
"""

_FLWR = r"""case " $* " in *" --help "* | *" -h "*) exec flwr "$@" ;; " run "*) ;; *) exec flwr "$@" ;; esac
wait_for_superlink
case " $* " in *" --stream "*) ;; *) exec flwr "$@" ;; esac
# Flower exits with 0 even when the run that it streams fails, so ask how that ended.
PYTHONUNBUFFERED=1 flwr "$@" | {
  run=
  while IFS= read -r line || [ "$line" ]; do
    printf '%s\n' "$line"
    case $line in *"started run "* | *'"run-id": "'*) run=${run:-$(printf %s "$line" | tr -cd 0-9)} ;; esac
  done
  [ "$run" ] || exit 1
  status=$(flwr list --run-id "$run" --format json | sed -n 's/.*"status": "\([a-z:]*\)".*/\1/p')
  [ "$status" = finished:completed ] || { echo "Run $run did not complete (${status:-no status})." >&2; exit 1; }
}
"""

_DEVICE = r"""[ -e "${1-}" ] || { echo "Usage: $0 TABLE [flags of flower-supernode], where TABLE exists" >&2; exit 2; }
command -v flwr-iot-supernode >/dev/null || { echo "Install flwr-iot, or activate its environment." >&2; exit 2; }
case $1 in /*) table=$1 ;; *) table=$PWD/$1 ;; esac
table=$(printf %s "$table" | sed 's/\\/\\u005C/g; s/"/\\u0022/g')  # as a string of TOML
shift
cd "$here"
trap 'kill "${node-}" 2>/dev/null || :; wait; exit 0' INT TERM HUP
# After a crash, the SuperLink refuses the key for up to a minute, and the SuperNode then exits.
while :; do
  flwr-iot-supernode --superlink ADDRESS --root-certificates ca.pem --auth-supernode-private-key key \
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
        "start.sh": ("Runs the SuperLink and the proxy, and registers the keys. Any flags go to nginx.", _START),
        "superlink.sh": ("Starts Flower's SuperLink, which listens on this machine alone.", _SUPERLINK),
        "proxy.sh": ("Starts the proxy that the devices connect to.", _PROXY),
        "register.sh": (
            "Registers the keys of the named devices, or of all, unless they are already.",
            _WAIT + _REGISTER,
        ),
        "withdraw.sh": ("Withdraws the keys of the named devices for good.", _WITHDRAW),
        "flwr.sh": ("Runs Flower's command against this SuperLink.", _WAIT + _FLWR),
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
