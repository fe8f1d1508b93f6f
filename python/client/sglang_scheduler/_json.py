"""Results as values that strict JSON can hold."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

_FLOAT32_MAX = 3.4028234663852886e38


def plain(value: Any) -> Any:
    """An infinity becomes the furthest float32, as SGLang sends it, and NaN becomes None."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(_FLOAT32_MAX, value)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: plain(getattr(value, name)) for name in names}
    return value
