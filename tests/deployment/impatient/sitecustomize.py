"""On the path of a live test's programs, this has Flower give a silent node or run up after 20 seconds, and not 60."""

import sys
from importlib.machinery import PathFinder

CONSTANTS = {
    "flwr.supercore.heartbeat": {"HEARTBEAT_DEFAULT_INTERVAL": 10},
    "flwr.supernode.fleet_http_connection": {"HEARTBEAT_DEFAULT_INTERVAL": 10},
    "flwr.supercore.corestate.sql_corestate": {"HEARTBEAT_PATIENCE": 2 / 3},
}


class Finder:
    def find_spec(self, name, path, target=None):
        if name not in CONSTANTS:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_change(module):
            load(module)
            assert CONSTANTS[name].keys() <= vars(module).keys()
            vars(module).update(CONSTANTS[name])

        spec.loader.exec_module = load_and_change
        return spec


sys.meta_path.insert(0, Finder())
