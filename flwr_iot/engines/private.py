"""Every use of a private name of Flower or Ray. `tests/engines/test_private_names.py` fails when one of them moves."""

import importlib
import logging
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from flwr.app import Message, Metadata, RecordDict
from flwr.app.message.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID as SUPERLINK_NODE_ID
from flwr.common.constant import ErrorCode
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from flwr.supercore import telemetry
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

from .processes import swapped

RUN_ID = 1
SUPERNODE_IDLE_SECONDS = 3
CLIENT_APP_MODULE = "flwr.supernode.cli.flwr_clientapp"
CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
NO_REPLY = ErrorCode.REPLY_MESSAGE_UNAVAILABLE
_IDLE_AGENTS = [
    "--dashboard_agent_command=sh -s --", "--runtime_env_agent_command=sh -s --", "--metrics-agent-port=1",
    "--metrics_export_port=1", "--dashboard_agent_listen_port=1", "--runtime_env_agent_port=1",
]  # fmt: skip


@contextmanager
def flower_session(quiet: bool = False) -> Iterator[None]:
    """Let `Message()` work outside Flower's runtime, and keep Flower from sending telemetry."""
    logger = logging.getLogger("flwr")
    level = logger.level
    with ExitStack() as stack:
        stack.enter_context(swapped(telemetry, FLWR_TELEMETRY_ENABLED="0"))
        if TaskIdentity._run_id is None:
            # Left in place afterwards, since another thread's run may still need it.
            TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SUPERLINK_NODE_ID
        stack.callback(logger.setLevel, level)
        logger.setLevel(logging.CRITICAL if quiet else level)
        yield


@contextmanager
def classic_waits_checked(check: Callable[[int], None]) -> Iterator[None]:
    """Tell `check` how many clients a classic strategy is about to wait for, which it would do for a day."""
    from flwr.server.client_manager import SimpleClientManager

    wait_for = SimpleClientManager.wait_for

    def checked(manager: SimpleClientManager, num_clients: int, *more: Any, **named: Any) -> bool:
        check(num_clients)
        return wait_for(manager, num_clients, *more, **named)

    with swapped(SimpleClientManager, wait_for=checked):
        yield


def look_again_soon_for_parts() -> None:
    """Flower announces a message before it has sent the parts, and whoever asks too early would wait a whole second."""
    from flwr.supercore.inflatable import inflatable_utils

    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        pull.__kwdefaults__ = {**(pull.__kwdefaults__ or {}), "initial_backoff": 0.05}


def run_supernode(sleep: Callable[[float], None], start_superexec: Callable[[list[str]], Any]) -> None:
    """Run `flower-supernode`, with other ways to pause and to start the SuperExec's command."""
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    ours = {"time": SimpleNamespace(sleep=sleep), "subprocess": SimpleNamespace(Popen=start_superexec)}
    with swapped(start_client_internal, **ours):
        flower_supernode()


def run_superexec(start_app: Callable[[list[str]], Any]) -> None:
    """Run `flower-superexec`, with another way to start each message's command."""
    from flwr.supercore.cli import flower_superexec
    from flwr.supercore.superexec.executor import subprocess_executor

    def start(command: list[str], **streams: Any) -> Any:
        return start_app(command) if command[0] == "flwr-clientapp" else subprocess.Popen(command, **streams)

    with swapped(subprocess_executor, subprocess=SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL)):
        flower_superexec()


def run_client_app(command: list[str]) -> None:
    """Run a `flwr-clientapp` command in this process."""
    sys.argv = command
    importlib.import_module(CLIENT_APP_MODULE).flwr_clientapp()


def set_message_id(metadata: Metadata, message_id: str) -> None:
    vars(metadata)["_message_id"] = message_id


def restore_message(metadata: Metadata, content: RecordDict) -> Message:
    return make_message(metadata, content)


def state_to_bytes(state: RecordDict) -> bytes:
    return bytes(recorddict_to_proto(state).SerializeToString())


def state_from_bytes(data: bytes) -> RecordDict:
    return recorddict_from_proto(ProtoRecordDict.FromString(data))


def reload_ray_settings() -> None:
    """Ray reads its authentication settings from the environment once, perhaps before we have set them."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


@contextmanager
def ray_on_loopback() -> Iterator[None]:
    """Within this, `ray.init` binds loopback alone and starts no API server, which would ask which cloud it is on.

    It also leaves out the autoscaler and the log relay, which one machine does not need.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    def skip(*_args: Any, **_kwargs: Any) -> None:
        pass

    with (
        swapped(ray_constants, ENABLE_RAY_CLUSTER=False),
        swapped(Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip),
    ):
        yield


@contextmanager
def ray_without_uv() -> Iterator[None]:
    """Under `uv run`, Ray would upload the working folder and build an environment from it for each worker."""
    from ray._private import ray_constants

    with swapped(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False):
        yield


@contextmanager
def ray_without_agents() -> Iterator[None]:
    """Within this, `ray.init` starts no agents for metrics and runtime environments, which cost over a second.

    The raylet insists on two commands, and waits for their ports unless it is told them. An idle shell ends with it.
    """
    from ray._private import services

    start = services.start_ray_process

    def without_agents(command: list[str], process_type: str, *more: Any, **named: Any) -> Any:
        return start(command + _IDLE_AGENTS * (process_type == "raylet"), process_type, *more, **named)

    with swapped(services, start_ray_process=without_agents):
        yield


def ray_shutdown_at_once() -> None:
    """End a Ray that we started. It holds nothing worth a graceful end."""
    import ray
    from ray._private.node import Node

    kill: Callable[..., None] = Node.kill_all_processes
    with swapped(Node, kill_all_processes=lambda node, **_: kill(node, check_alive=False, wait=True)):
        ray.shutdown()


def core_limit() -> int:
    """Return the cores that this machine or container has."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True, truncate=False) + 0.5)


def memory_limit() -> int:
    """Return the bytes of memory that this machine or container has."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def session_folder() -> str:
    """Return Ray's folder on this worker's machine, which goes when Ray does even if the worker is killed."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    return str(node.get_session_dir_path())


def post_note(board: str, text: str) -> None:
    """Put a text into the cluster's key-value store, where posting it again changes nothing."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(board + text, b"")


def posted_notes(board: str) -> list[str]:
    from ray.experimental.internal_kv import _internal_kv_list

    return [key.decode().removeprefix(board) for key in _internal_kv_list(board)]


def clear_notes(board: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(board, del_by_prefix=True)
