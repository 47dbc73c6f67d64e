"""Read an offline W&B run back from its file."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32 * 1024, 7
ENDS_A_RECORD = (1, 4)


def records_in(path):
    data, position, parts = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        parts += data[position - length : position]
        if kind in ENDS_A_RECORD:
            yield Record.FromString(parts)
            parts = b""


def as_dict(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, folder="."):
        (path,) = {path.resolve() for path in Path(folder).rglob("run-*.wandb")}
        self.files, self.rows, self.axes, self.summary, self.config = path.parent / "files", [], {}, {}, {}
        for record in records_in(path):
            self.summary |= as_dict(record.summary.update)
            self.config |= as_dict(record.config.update)
            if record.HasField("history"):
                self.rows.append(as_dict(record.history.item))
            if record.HasField("metric"):
                self.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric

    def column(self, key):
        return [row[key] for row in self.rows if key in row]
