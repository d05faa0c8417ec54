"""The whole state of the live dashboard in one message, so that a reloaded page needs no history.

Layout: a uint32 header length, the JSON header padded to four bytes, then float32 values: for each
entry of the header's `series`, its x values and then its y values.
"""

from __future__ import annotations

import json
import struct

import numpy as np

from perfnb.records.record import Record
from perfnb.views import markup
from perfnb.views.charts import CHARTS, ChartData, x_limit, y_limits
from perfnb.views.headlines import Headlines


class Snapshots:
    def __init__(self) -> None:
        self.data = ChartData()
        self._headlines = Headlines()

    def take(self, record: Record) -> bytes:
        every = self.data.series(record)
        series = {mark.key: every[mark.key] for chart in CHARTS for mark in chart.marks}
        header = json.dumps(
            {
                "summary": markup.summary(record, self._headlines.tiles(record)),
                "details": markup.details(record),
                **{f"legend {chart.key}": markup.legend(chart, series) for chart in CHARTS},
                "steps": len(record.steps),
                "last_step": x_limit(record),
                "limits": {chart.key: y_limits(chart, series) for chart in CHARTS},
                "series": [(key, len(x)) for key, (x, _) in series.items()],
            }
        ).encode()
        header += b" " * (-len(header) % 4)
        values = np.concatenate([array for pair in series.values() for array in pair])
        values[np.abs(values) > 1e30] = np.nan
        return struct.pack("<I", len(header)) + header + values.astype("<f4").tobytes()
