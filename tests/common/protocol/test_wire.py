import gc
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from threading import get_ident

import numpy as np
import pytest

from fedmeadow.common.protocol import wire


@pytest.mark.parametrize("read", [wire.from_record, wire.view_record])
def test_a_thread_may_read_a_record_while_another_parses_a_header(read):
    record = wire.to_record({"weight": np.full((2, 3), 7)})
    reader, others = get_ident(), []

    def read_meanwhile(*_):
        # A collection is what lets another thread run in the middle of a parse.
        if get_ident() == reader and sys._getframe(1).f_code.co_name == "parse":
            others.append(other := thread.submit(read, record))
            wait([other], timeout=0.005)

    thresholds = gc.get_threshold()
    with ThreadPoolExecutor(1) as thread:
        gc.callbacks.append(read_meanwhile)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            own = read(record)
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(read_meanwhile)
    for arrays in (own, *(other.result() for other in others)):
        assert arrays["weight"].tolist() == [[7] * 3] * 2
