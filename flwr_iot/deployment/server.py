"""The `ServerApp` of a real federation. Its run config holds the settings."""

import logging

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from ..engines.private import look_again_soon_for_parts
from ..errors import DataError, RunFailedError, SettingsError

_EXPECTED = (SettingsError, DataError, RunFailedError, OSError, MemoryError)

server_app = ServerApp()


def _plainly(record: logging.LogRecord) -> bool:
    """An expected error has to reach Flower, which marks the run as failed, and would log a traceback."""
    if record.exc_info and isinstance(error := record.exc_info[1], _EXPECTED):
        record.msg, record.args, record.exc_info = "The run failed: %s", (str(error) or "out of memory.",), None
    return True


@server_app.main()
def _main(grid: Grid, context: Context) -> None:
    from .run import Deployment
    from .run_config import read_run_config

    logging.getLogger("flwr").addFilter(_plainly)
    look_again_soon_for_parts()
    with (deployment := Deployment(read_run_config(context.run_config), grid)):
        deployment.conclude()
