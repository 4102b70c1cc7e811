"""Importing this loads what a node needs in every round, so that each message's process finds it loaded."""

import importlib
from contextlib import suppress

from ..clients.trainers.fused import compile_kernels
from ..engines.private import CLIENT_APP_MODULE, look_again_soon_for_parts

for _module in (CLIENT_APP_MODULE, f"{__package__}.node"):
    importlib.import_module(_module)
look_again_soon_for_parts()
with suppress(Exception):  # the first message that trains then fails in the same way, and reports it
    compile_kernels()
