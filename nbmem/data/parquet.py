"""Reads the rows of a Parquet file as plain Python values."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# `datasets` stores objects whose keys differ, such as messages of which some have tool calls, as text of this type.
_JSON_TYPE = "arrow.json"


def read_rows(file: Path, batch_rows: int) -> Iterator[dict[str, Any]]:
    """Yield each row by its columns' names. Only `batch_rows` of them are in RAM at once."""
    import pyarrow.parquet

    with file.open("rb") as stream:
        for batch in pyarrow.parquet.ParquetFile(stream, buffer_size=2**20).iter_batches(batch_rows):
            with_json = [column for column in batch.schema if _JSON_TYPE in str(column.type)]
            for row in batch.to_pylist():
                yield row | {column.name: _decoded(row[column.name], column.type) for column in with_json}


def _decoded(value: Any, arrow_type: Any) -> Any:
    """Return a value with the objects in place of their JSON text, at any depth."""
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list):
        return [_decoded(item, arrow_type.value_type) for item in value]
    is_json = getattr(arrow_type, "extension_name", "") == _JSON_TYPE
    return json.loads(value) if is_json and value is not None else value
