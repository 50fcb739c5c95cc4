"""Reads the file that --config names. It may hold keys, so no error quotes it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from moray_worker.contract.errors import StartupError

_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(path: Path, switches: Collection[str]) -> dict[str, Any]:
    """YAML, and so JSON too. Keys are flag names, with dashes or underscores."""
    values: dict[str, Any] = {}
    for key, value in _read_mapping(path).items():
        name = key.replace("-", "_")
        if value in _NULLS:
            if "key" in name.lower():  # As in `api-key:secret`, the name may hold the key.
                raise StartupError(f"a key in {path} is empty; write it like api-key: 'KEY', or remove it")
        elif (switch := name.removeprefix("no_")) in switches:
            try:
                values[switch] = TypeAdapter(bool).validate_python(value) == (switch == name)
            except ValidationError:
                raise StartupError(f"{name} in {path} must be true or false") from None
        else:
            values[name] = value
    return values


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        # YAML refuses a tab at the end of a line. JSON's detection knows every byte-order mark.
        lines = raw.decode(json.detect_encoding(raw)).split("\n")
        root = yaml.compose("\n".join(map(str.rstrip, lines)), yaml.SafeLoader)
        if root is None or root.value == "":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must map setting names to values")
        return {str(_value_of(key)): _value_of(value) for key, value in root.value}
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, LookupError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartupError(f"cannot read {path}: it is not valid YAML{place}") from None


def _value_of(node: yaml.Node) -> Any:
    """Text, like a flag's value: YAML would read 0100 as 64. A mapping stands for JSON, and has types."""
    if isinstance(node, yaml.MappingNode):
        return json.loads(json.dumps(yaml.SafeLoader("").construct_document(node), default=str))
    return yaml.BaseLoader("").construct_document(node)
