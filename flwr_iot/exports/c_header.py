"""Writes a model as one C99 header, and says what it needs of a microcontroller."""

import hashlib
from pathlib import Path

import jinja2
import numpy as np

from ..datasets.encode import FURTHEST_DEVIATIONS
from ..datasets.history import FAINT, MEANS, MEMORY, YOUTH
from ..datasets.reading.codes import LARGEST
from ..errors import require
from ..models.model import Model
from . import c_literals
from .c_tables import Table, tables_of, words_of
from .sources import debounce_of, target_units

# Upper bounds for a Cortex-M4 under gcc -Os and -O2, with what the header draws from the C libraries.
_CODE_BYTES = {"model_score": 1300, "model_remember": 800, "model_fuse": 600, "expf": 900}
_LAYER_BYTES, _WORD_TABLE_BYTES = 100, 28
_FRAME_BYTES = 320


def render(model: Model) -> tuple[bytes, list[str]]:
    blueprint = model.blueprint
    require(
        not blueprint.module,
        f"A C header holds only the built-in network, and this run has --model {blueprint.module}. "
        "Export it as .onnx, or train without --model.",
    )
    require(
        all(not np.isnan(array).any() for array in model.weights.values()),
        "Some of the model's weights are not numbers, so it cannot be exported.",
    )
    tables, words, widths = tables_of(model), words_of(model), blueprint.widths
    # Hidden layers take turns in two buffers.
    buffers = [max(widths[first:-1:2]) for first in (1, 2) if widths[first:-1]]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"real": c_literals.real, "pair": c_literals.pair, "listed": c_literals.listed}
    body = environment.get_template("header.h.jinja").render(
        **tables, words=words, widths=widths, buffers=buffers, inputs=len(blueprint.table.columns),
        task=blueprint.task, history=blueprint.history, encoded=blueprint.encoder.width, threshold=model.threshold,
        debounce=debounce_of(model), units=target_units(blueprint),
        FAINT=FAINT, MEANS=MEANS, YOUTH=YOUTH, FURTHEST=FURTHEST_DEVIATIONS, LARGEST=LARGEST,
    )  # fmt: skip
    # With a guard of its own, a second model in one translation unit is an error, and is not silently left out.
    guard = f"MODEL_H_{hashlib.sha256(body.encode()).hexdigest()[:12].upper()}"
    header = f"#ifndef {guard}\n#define {guard}\n\n{body}\n#endif\n"
    return header.encode(), [_needs(model, body, tables, words, buffers)]


def footnote(text: str) -> bytes:
    return f"/* {text} */\n".encode()


def _needs(model: Model, body: str, tables: dict[str, Table], words: dict[int, Table], buffers: list[int]) -> str:
    blueprint, fused = model.blueprint, bool(tables["priors"])
    readings, of_last = len(blueprint.table.columns), debounce_of(model)[1]
    constants = sum(table.size for table in (*tables.values(), *words.values()))
    code = sum(size for function, size in _CODE_BYTES.items() if f" {function}(" in body)
    code += _LAYER_BYTES * (len(blueprint.widths) - 1) + _WORD_TABLE_BYTES * len(words)
    memory = 8 * MEMORY * len(tables["numbers"]) * bool(blueprint.history)
    state = 4 + memory + -(-of_last // 4) * 4 * (of_last > 1)
    stack = _FRAME_BYTES + 4 * (readings + blueprint.widths[0] + sum(buffers) + blueprint.widths[-1] * (1 + fused))
    return (
        f"On a Cortex-M4 it needs up to {constants + code:,} bytes of flash and {state + stack:,} bytes of RAM: "
        f"{state:,} for a device's model_state, and {stack:,} of stack."
    )
