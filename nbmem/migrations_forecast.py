"""Reads the estimates that earlier releases stored in a run's plan.json."""

import dataclasses
from types import GenericAlias
from typing import Any


def stored_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a dataclass, from what any release stored of it.

    A field that is newer gets its default, or else its type's empty value. A key that is no field is left out.
    """
    arguments = {}
    for field in dataclasses.fields(kind):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if field.name in stored:
            arguments[field.name] = stored[field.name]
        elif has_default:
            continue
        elif isinstance(field.type, type | GenericAlias):  # Such as int or list[str], and unlike a union.
            make_empty: Any = field.type
            arguments[field.name] = make_empty()
        else:
            arguments[field.name] = None
    return arguments
