"""The peak memory of a process and all that it starts."""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import psutil

LOOK_EVERY_S, LOOKS_PER_LISTING = 0.1, 20
#: The growth after which PSS is read again, and so about how far the result may be too low.
GROWTH = 1.005


def peak_pss(process: subprocess.Popen) -> int:
    """Waits for it to end. PSS counts a page that several processes share only once.

    Reading it walks every page and slows the run, so it is read only when RSS is at a new high.
    """
    root, peak, highest = psutil.Process(process.pid), 0, 0
    family = [root]
    for look in count():
        if process.poll() is not None:
            break
        if look % LOOKS_PER_LISTING == 0:
            with suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
        if (rss := _total(family, lambda own: own.memory_info().rss)) > highest * GROWTH:
            peak, highest = max(peak, _total(family, lambda own: own.memory_full_info().pss)), rss
        time.sleep(LOOK_EVERY_S)
    return peak


def _total(family: list[psutil.Process], size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in family:
        with suppress(psutil.Error):
            total += size(process)
    return total
