"""Writes a model as one C99 header, and says what it needs of a microcontroller."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets import lags, seasons
from ..datasets.encode import FURTHEST_DEVIATIONS
from ..datasets.history import FAINT, MEANS, MEMORY, YOUTH
from ..datasets.reading.codes import LARGEST
from ..datasets.scaling import FAR_FROM_ANY_HOUR, HOUR, HOURS
from ..datasets.timetable import EARLY
from ..errors import require
from ..models.blueprint import Blueprint
from ..models.c_source import CELL_BYTES, CArray, CForm, divisor, rendered
from ..models.health import COUNTERS
from ..models.model import Model
from ..models.totals import CARRIED
from .alarm_rule import c_debounced
from .c_tables import tables_of, words_of
from .sources import reach_of, sources_of, target_cycle, target_units

# Upper bounds for a Cortex-M4 under gcc -Os and -O2, with what the header draws from the C libraries.
_CODE_BYTES = {
    "model_score": 1300,
    "model_remember": 800,
    "model_watch": 400,
    "model_usual": 500,
    "model_steps": 200,
    "model_outlook": 8000,
    "model_calendar": 5500,
    "expf": 900,
}
_WORD_TABLE_BYTES = 28
_FRAME_BYTES, _FORECAST_FRAME_BYTES = 320, 900
_STRING_OR_PREFIX = re.compile(r'"[^"\n]*"|\b(model|MODEL)(?=_)')  # our strings hold no plain quote


def render(model: Model, name: str) -> tuple[bytes, list[str]]:
    """Every name in the header starts with the file's `name`, so that two models can share a source file."""
    blueprint, folder = model.blueprint, Path(__file__).parent
    family = model.family.c_form(model.weights, sources_of(blueprint))
    require(
        all(not np.isnan(array).any() for array in model.weights.values()),
        "Some of the model's weights are not numbers, so it cannot be exported. Train it again with a lower --lr.",
    )
    tables, words = tables_of(model), words_of(model)
    body = rendered(
        (folder / "header.h.jinja").read_text("utf-8"), folder,
        **tables, words=words, family=family, widths=blueprint.widths, inputs=len(blueprint.table.columns),
        task=blueprint.task, history=blueprint.history, encoded=blueprint.encoder.width, threshold=model.threshold,
        debounce=model.debounce, judged=c_debounced(model.debounce), warm_up=model.warm_up,
        units=target_units(blueprint), FAR_FROM_ANY_HOUR=FAR_FROM_ANY_HOUR,
        lags=blueprint.lags, calendar=blueprint.calendar, seasons=seasons,
        reach=reach_of(model), target_cycles=target_cycle(blueprint) is not None,
        **_of_a_forecast(blueprint),
        FAINT=FAINT, MEANS=MEANS, YOUTH=YOUTH, FURTHEST=FURTHEST_DEVIATIONS, LARGEST=LARGEST, HOURS=HOURS, HOUR=HOUR,
    )  # fmt: skip
    # With a guard of its own, a second model of the same name is an error, and is not silently left out.
    guard = f"MODEL_H_{hashlib.sha256(body.encode()).hexdigest()[:12].upper()}"
    header = _prefixed(f"#ifndef {guard}\n#define {guard}\n\n{body}\n#endif\n", name)
    return header.encode(), [_needs(model, body, [*tables.values(), *words.values()], len(words), family)]


def _of_a_forecast(blueprint: Blueprint) -> dict[str, Any]:
    if blueprint.lags is None:
        return {}
    target = sources_of(blueprint)[blueprint.target_place].reading
    return {"target": target, "resolution": divisor(blueprint.lags.resolution), "past": lags, "EARLY": EARLY}


def _prefixed(header: str, name: str) -> str:
    prefix = "_".join(re.findall("[a-z0-9]+", name.lower()))
    prefix = prefix if prefix[:1].isalpha() else f"model_{prefix}".rstrip("_")
    prefixes = {"model": prefix, "MODEL": prefix.upper()}
    return _STRING_OR_PREFIX.sub(lambda found: prefixes.get(found[1], found[0]), header)


def footnote(text: str) -> bytes:
    return f"/* {text} */\n".encode()


def _needs(model: Model, body: str, tables: list[CArray], word_tables: int, family: CForm) -> str:
    blueprint, of_last = model.blueprint, model.debounce[1]
    code = sum(size for function, size in _CODE_BYTES.items() if f" {function}(" in body)
    flash = code + _WORD_TABLE_BYTES * word_tables + sum(table.size for table in tables) + family.flash
    memory = 2 * CELL_BYTES * MEMORY * len(blueprint.encoder.standard) * bool(blueprint.history)
    counters = CELL_BYTES * ((COUNTERS + 1) * len(blueprint.encoder.numbers) + CARRIED * len(blueprint.totals))
    flags = CELL_BYTES * math.ceil((of_last - 1) / CELL_BYTES)  # a byte each, and padding
    state = (4 + blueprint.calendar) * CELL_BYTES + memory + counters + flags
    floats = len(blueprint.table.columns) + blueprint.widths[0] + blueprint.widths[-1]
    stack = _FRAME_BYTES + CELL_BYTES * floats + family.stack
    if ahead := blueprint.lags:
        state += CELL_BYTES * (8 + ahead.window + 2 * ahead.horizon)
        stack += _FORECAST_FRAME_BYTES
    return (
        f"On a Cortex-M4 it needs up to {flash:,} bytes of flash and {state + stack:,} bytes of RAM: "
        f"{state:,} for a device's state, and {stack:,} of stack."
    )
