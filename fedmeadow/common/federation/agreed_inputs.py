"""Caveats on new rows."""

from fedmeadow.common.arrays import Array
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.notices import Notices


def unfamiliar(pool: Pool, rows: Array) -> list[str]:
    notices = Notices()
    pool.pooled.note_unfamiliar(rows, notices)
    return notices.texts()
