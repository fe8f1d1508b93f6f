"""Typed access to a config.json, with errors that name the key."""

from collections.abc import Mapping
from typing import Any

from ...config import StartupError

_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38


class OtherArchitecture(StartupError):
    """Our own forward pass cannot run this model, but transformers may."""


class Settings:
    """One object of a config.json. A null counts as absent, as it does in transformers."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self._prefix = prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = _INT32_MAX
    ) -> int:
        value = self.get(key, default)
        # 4096.0 will do: a script that scales a context length writes it so.
        if type(value) not in (int, float) or not minimum <= value <= maximum or value % 1:
            raise self.error(key, f"must be an integer from {minimum} to {maximum}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < _FLOAT32_MAX:
            raise self.error(key, "must be a positive float32 number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "must be true or false")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "must be an object")
        return Settings(value, f"{self._prefix}{key}.")

    def error(self, key: str, problem: str, kind: type[StartupError] = StartupError) -> Exception:
        found = repr(self.values[key])[:80] if key in self.values else "nothing"
        return kind(f"config.json: {self._prefix}{key} {problem}, got {found}")
