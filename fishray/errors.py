"""User-facing errors. Each names the file or setting, and the cause."""

import difflib
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError


class FishrayError(Exception):
    """The command failed; the message gives the cause."""


class UsageError(FishrayError):
    """A setting or an argument is invalid."""


class DamagedFileError(FishrayError):
    """A stored file is missing or corrupt, while the storage itself works."""


def format_unknown_key(key: str, known_keys: list[str]) -> str:
    return f"unknown setting '{key}' (the nearest is '{difflib.get_close_matches(key, known_keys, n=1, cutoff=0)[0]}')"


def format_name_list(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", …" if names[5:] else "")


def validate_model[Model: BaseModel](model: type[Model], values: Mapping[str, Any], source: str) -> Model:
    """Build `model` from `values`; a UsageError names `source`, the key and, if unknown, the nearest known key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = "; ".join(_describe_error(detail, model) for detail in error.errors())
        raise UsageError(f"{source}: {details}") from None


def _describe_error(detail: Mapping[str, Any], model: type[BaseModel]) -> str:
    key = ".".join(str(part) for part in detail["loc"])
    if detail["type"] == "extra_forbidden":
        return format_unknown_key(key, _list_dotted_keys(model))
    reason = detail["msg"].removeprefix("Value error, ")
    if not key or detail["type"] == "missing":
        return f"{key}: {reason}".removeprefix(": ")
    return f"{key}: {reason} (found {detail['input']!r})"


def _list_dotted_keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                keys += [f"{name}.{inner}" for inner in _list_dotted_keys(annotation)]
    return keys
