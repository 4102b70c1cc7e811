"""What a private model may say about how its table is written. None of it may come from a client's cells."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..datasets.dataset import Column, Schema
from ..datasets.reading import columns
from ..datasets.reading.codes import given_codes
from ..datasets.target import Target, label_key
from ..device.log import Log
from ..errors import require

_STOCK_LABELS = ("0", "1", "normal", "anomaly")  # the reader supplies these where a table has just one label


def refuse_found_codes(schema: Schema) -> None:
    found = {code for column in filter(None, [*schema.columns, schema.target]) for code in column.missing}
    codes = ",".join(f"{code:.10g}" for code in sorted(found))
    require(
        schema.reading.missing is not None or not codes,
        f"The table seems to write {codes} where a reading is missing. A private model may not carry a code that was "
        f"found in the clients' rows, so confirm it with --missing={codes}, or pass --missing none if it is a reading.",
    )


def refuse_clients_labels(schema: Schema, servers: Sequence[Log]) -> None:
    if not schema.target:
        return
    reading, held = schema.reading, np.concatenate([log.data.y for log in servers])
    stock = _STOCK_LABELS if schema.target.marks_anomalies else ()
    named = set(map(label_key, filter(None, (reading.normal, reading.anomaly, *stock))))
    advice = "Name it with --normal or --anomaly" if stock else "Leave those rows out"
    for index, label in enumerate(schema.target.classes):
        require(
            label_key(label) in named or index in held,
            f"The label {label!r} is only in the clients' rows, and a private model may not show that a client has it. "
            f"{advice}, or give the server more rows with a larger --global-test.",
        )


def public_schema(schema: Schema, servers: Sequence[Log]) -> Schema:
    """Return the schema with only what the user's flags and the server's own rows say.

    What is left open here, such as a decimal mark, is worked out afresh from each table that the model reads.
    """
    return schema.model_copy(
        update={
            "columns": [_public_column(column, schema, servers) for column in schema.columns],
            "target": schema.target and _public_target(schema.target, schema),
            "clock": replace(schema.clock, order=None),
        }
    )


def _public_target(target: Target, schema: Schema) -> Target:
    decimal = None if target.classes else schema.reading.decimal
    return replace(target, unit=None, decimal=decimal, grouped=False, anomalies=())


def _public_column(column: Column, schema: Schema, servers: Sequence[Log]) -> Column:
    reading, own = schema.reading, [log.data.features[column.name] for log in servers]
    optional = any(cells.isna().all() for cells in own)
    if not column.numeric:
        return Column(column.name, numeric=False, optional=optional)
    values = np.concatenate([cells.to_numpy()[log.streams.order] for cells, log in zip(own, servers, strict=True)])
    devices = np.repeat(np.arange(len(own)), list(map(len, own)))
    # A run that began before found codes were refused keeps them. A switch in words keeps its 0 and 1.
    codes = column.missing if reading.missing is None else given_codes(reading.missing)[0] or ()
    may_be_total = reading.labels_optional and not servers[0].data.task
    origins = columns.RowOrigins(devices, True, None, len(values))
    return Column(
        column.name, numeric=True, decimal=reading.decimal, optional=optional,
        missing=tuple(code for code in codes if code not in values),
        total=may_be_total and columns.is_total(column.name, values, origins),
    )  # fmt: skip
