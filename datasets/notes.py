"""What a device and the server tell each other beside models. A note goes as JSON where it crosses a network."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator


def _written(array: NDArray[Any]) -> str:
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def _read(value: Any) -> NDArray[Any]:
    try:
        array = np.load(io.BytesIO(base64.b64decode(value))) if isinstance(value, str) else np.asarray(value)
    except (EOFError, MemoryError) as error:
        raise ValueError(str(error)) from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise ValueError("should be an array of numbers")
    return array


Array = Annotated[NDArray[Any], PlainValidator(_read), PlainSerializer(_written, when_used="json")]
Count = Annotated[int, Field(ge=0, lt=1 << 40)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Note(BaseModel):
    model_config = ConfigDict(defer_build=True)
