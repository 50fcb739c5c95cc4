"""Read a checkpoint's JSON files, with errors that name the file and the field."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moray_worker.contract.errors import StartupError


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file; empty if the file is absent and not required."""
    try:
        # Given bytes, the parser detects the encoding and skips a byte-order mark.
        content = json.loads(path.read_bytes(), object_hook=_restore_float)
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path} is missing") from None
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _restore_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


@dataclass(frozen=True)
class Config:
    """Checked access to a config's fields. A null counts as absent."""

    fields: Mapping[str, Any]
    origin: str = "config.json"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def section(self, name: str) -> "Config":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.refusal(name, "must be an object")
        return Config(value, f"{self.origin}: {name}")

    def count(self, name: str, default: int | None = None, *, maximum: int = 2**31 - 1) -> int:
        value = self._required(name, default)
        if type(value) is not int or not 1 <= value <= maximum:
            raise self.refusal(name, f"must be a whole number from 1 to {maximum}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._required(name, default)
        if not _is_positive(value):
            raise self.refusal(name, "must be a number from 1e-30 to 1e30")
        return float(value)

    def numbers(self, name: str, length: int) -> list[float]:
        value = self._required(name, None)
        if not isinstance(value, list) or len(value) != length or not all(map(_is_positive, value)):
            raise self.refusal(name, f"must list {length} numbers from 1e-30 to 1e30")
        return [float(item) for item in value]

    def flag(self, name: str, default: bool | None = None) -> bool:
        value = self._required(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name, "must be true or false")
        return value

    def choice(self, name: str, known: Collection[str], default: str | None = None) -> str:
        value = self._required(name, default)
        if not isinstance(value, str) or value not in known:
            raise self.refusal(name, f"must be one of {', '.join(known)}")
        return value

    def choices(self, name: str, known: Collection[str]) -> list[str]:
        """A list, or a string of letters, whose items are all known."""
        value = self._required(name, None)
        if not isinstance(value, list | str) or not value:
            raise self.refusal(name, "must be a list that is not empty")
        return [Config({name: item}, self.origin).choice(name, known) for item in value]

    def expect(self, **supported: Any) -> None:
        """Refuse a field that is present with any value but the one that Moray implements."""
        for name, value in supported.items():
            if self.get(name, value) != value:
                raise self.refusal(name, f"is supported only as {json.dumps(value)}")

    def refusal(self, name: str, problem: str) -> StartupError:
        return StartupError(f"{self.origin}: {name} {problem}, but is {json.dumps(self.get(name))[:80]}")

    def _required(self, name: str, default: Any) -> Any:
        value = self.get(name, default)
        if value is None:
            raise StartupError(f"{self.origin}: {name} is missing")
        return value


def _is_positive(value: Any) -> bool:
    """And well within float32."""
    return type(value) in (int, float) and 1e-30 <= value <= 1e30
