"""The columns in which REDCap keeps its own books. They say nothing of a patient.

Whether the form of the outcome is complete may even give the label away.
"""

import re

from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.modalities.rows.cells.column import Cells

_OWN = re.compile(r"redcap_(event_name|repeat_instrument|repeat_instance|survey_identifier)")
_OWN_LABELLED = ("Event Name", "Repeat Instrument", "Repeat Instance", "Survey Identifier")
_STATUS = re.compile(r"\w+_complete|Complete\?( \(\d+\))?")
_SHOWS_REDCAP = re.compile(r"record_id|redcap_\w+|\w+___\w+|Complete\?")
_STATES = "^([012]|incomplete|unverified|complete)$"


def is_bookkeeping(cells: Cells, table: Joined) -> bool:
    """Say whether a column of the table is REDCap's own."""
    heading = cells.heading
    if heading in _OWN_LABELLED:
        return table.has("Complete?")
    if not _STATUS.fullmatch(heading):
        return bool(_OWN.fullmatch(heading))
    if not cells.matches(_STATES)[cells.known].all():
        return False
    # A question such as chemo_complete has only 0 and 1. An export ends in a form's status.
    is_last = heading == table.headings[-1]
    is_done = bool(cells.matches("^(2|complete)$").any())
    is_export = any(map(_SHOWS_REDCAP.fullmatch, table.headings))
    return is_last + is_done + is_export >= 2
