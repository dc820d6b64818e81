"""`DatabaseClock`: the time on which all nodes of one database agree."""

import math
import time
from typing import Any

from kuji.experiments import times

_MEASUREMENT_INTERVAL_SECONDS = 1.0
_MAX_IGNORED_OFFSET = times.SECOND // 4  # so that a correct clock gets no jitter from measurements
_SELECT_SERVER_TIME = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class DatabaseClock:
    """This machine's clock, corrected by its offset from a PostgreSQL server's."""

    def __init__(self) -> None:
        self._offset, self._next_measurement_time = 0, -math.inf

    def get_current_time(self) -> int:
        return times.get_current_time() + self._offset

    def measure_offset_if_due(self, driver_connection: Any, *_: object) -> None:
        """`driver_connection` is to PostgreSQL, and must not be in a transaction."""
        if time.monotonic() < self._next_measurement_time:
            return
        start_time = round(time.time() * times.SECOND)
        (server_time,) = driver_connection.execute(_SELECT_SERVER_TIME).fetchone()
        end_time = round(time.time() * times.SECOND)
        driver_connection.rollback()
        # Only the part beyond the round trip is certain to be an offset.
        offset = server_time - min(max(server_time, start_time), end_time)
        self._offset = offset if abs(offset) > _MAX_IGNORED_OFFSET else 0
        self._next_measurement_time = time.monotonic() + _MEASUREMENT_INTERVAL_SECONDS
