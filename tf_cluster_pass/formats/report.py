"""A Report as JSON, with the proto's field names and with numbers as numbers."""

from __future__ import annotations

import json
import math
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tf_cluster_pass.formats.atomic import write_file
from tf_cluster_pass.formats.disk import AnyPath
from tf_cluster_pass.protos.report_pb2 import Report


def report_json(report: Report) -> str:
    """Protobuf's own JSON would quote each int64, and leave out a cluster's `"id": 0`."""
    return json.dumps(_plain(report), indent=2) + "\n"


def write_report(report: Report, path: AnyPath) -> None:
    write_file(path, report_json(report).encode())


def _plain(message: Message) -> dict[str, Any]:
    fields = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message | str | int | float):
            fields[field.name] = _plain_value(field, value)
        else:
            fields[field.name] = [_plain_value(field, item) for item in value]
    return fields


def _plain_value(field: FieldDescriptor | Any, value: Any) -> Any:
    if isinstance(value, Message):
        return _plain(value)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such number; protobuf reads "Infinity" and "NaN"
    return value
