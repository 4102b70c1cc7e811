"""Fails when a private name that we rely on moves. Flower's are imported at the top of `engines.private`."""

import importlib
import inspect
import os
import re

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from imblearn.base import SamplerMixin

from flwr_iot.engines import private


def test_flowers(messages):
    message = Message(RecordDict(), 3, "train")
    private.set_message_id(message.metadata, "7")
    assert Message(RecordDict(), reply_to=message).metadata.reply_to_message_id == "7"
    assert "FLWR_TELEMETRY_ENABLED" in inspect.getsource(private.telemetry.create_event)
    state = RecordDict({"a": ConfigRecord({"b": b"c"}), "d": ArrayRecord()})
    assert private.state_from_bytes(private.state_to_bytes(state)) == state


def test_rays():
    from ray._private import node, services, worker

    with private.ray_on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    starts = inspect.getsource(node.Node.start_head_processes) + inspect.getsource(node.Node.start_ray_processes)
    assert all(f"self.{name}(" in starts for name in ("start_api_server", "start_monitor", "start_log_monitor"))
    assert '"_temp_dir"' in inspect.getsource(inspect.unwrap(worker.init))
    assert hasattr(node.Node, "get_session_dir_path")
    assert private.memory_limit() > 1 << 20
    assert 1 <= private.core_limit() <= os.cpu_count()
    assert "RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker._maybe_modify_runtime_env)
    assert {"check_alive", "wait"} <= inspect.signature(node.Node.kill_all_processes).parameters.keys()
    assert "start_ray_process(" in inspect.getsource(services.start_raylet)


def test_imbalanced_learns():
    assert "self._fit_resample(X, y" in inspect.getsource(SamplerMixin.fit_resample)


def test_a_supernode_pauses_briefly_for_its_app_and_long_when_idle():
    from flwr.supercore.superexec import run_superexec
    from flwr.supernode import start_client_internal

    from flwr_iot.deployment.supernode import Pace

    calls = set(re.findall(r"\btime\.(\w+)\(([\d.]*)", inspect.getsource(start_client_internal)))
    assert calls == {("sleep", "0.5"), ("sleep", str(private.SUPERNODE_IDLE_SECONDS))}
    assert "FLWR_SUPEREXEC_TASK_POLL_INTERVAL" in inspect.getsource(run_superexec)
    pace = Pace()
    assert [pace.pause(*each) for each in ((3, 100), (0.5, 101), (3, 102), (3, 120))] == [3, 0.1, 0.1, 3]


def test_a_supernode_starts_its_superexec_and_that_its_app_as_commands():
    from flwr.supercore.constant import TASK_TYPE_TO_COMMAND
    from flwr.supercore.superexec.executor import subprocess_executor
    from flwr.supernode import start_client_internal

    for module, names in ((start_client_internal, {"Popen"}), (subprocess_executor, {"Popen", "DEVNULL"})):
        assert set(re.findall(r"\bsubprocess\.(\w+)", inspect.getsource(module))) == names
    assert 'command = ["flower-superexec"]' in inspect.getsource(start_client_internal)
    assert "flwr-clientapp" in TASK_TYPE_TO_COMMAND.values()
    assert callable(importlib.import_module(private.CLIENT_APP_MODULE).flwr_clientapp)


def test_the_first_wait_for_a_messages_parts_is_a_default_that_can_be_changed():
    from flwr.supercore.inflatable import inflatable_utils

    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        assert inspect.signature(pull).parameters["initial_backoff"].kind is inspect.Parameter.KEYWORD_ONLY
