"""Collecting real nodes' replies, from a grid that blocks on a half-uploaded one as Flower's does."""

import threading

import pytest
from flwr.app import Message, RecordDict

from flwr_iot.engines.private import set_message_id
from flwr_iot.engines.remote import exchange


class Uploading:
    """Node 1 is uploading until `uploaded` is set. The others' replies are there from the second look on."""

    def __init__(self):
        self.uploaded, self.replies, self.looked = threading.Event(), {}, set()

    def push_messages(self, messages):
        for message in messages:
            set_message_id(message.metadata, key := str(message.metadata.dst_node_id))
            self.replies[key] = Message(RecordDict(), reply_to=message)
        return list(self.replies)

    def pull_messages(self, keys):
        ready = [self.replies.pop(key) for key in keys if key == "1" or key in self.looked]
        self.looked.update(keys)
        if "1" in keys:
            self.uploaded.wait(30)
        return ready


def asked(grid, timeout):
    return exchange(grid, [Message(RecordDict(), node, "train") for node in (1, 2, 3)], timeout)


def test_a_node_that_dies_while_uploading_costs_only_its_own_reply(messages):
    grid = Uploading()
    try:
        assert asked(grid, 0.5).keys() == {2, 3}
    finally:
        grid.uploaded.set()


def test_a_slow_upload_counts(messages):
    grid = Uploading()
    threading.Timer(0.5, grid.uploaded.set).start()
    assert asked(grid, 30).keys() == {1, 2, 3}


def test_a_grids_error_is_raised(messages):
    grid = Uploading()
    grid.pull_messages = lambda keys: 1 / 0
    with pytest.raises(ZeroDivisionError):
        asked(grid, 30)
