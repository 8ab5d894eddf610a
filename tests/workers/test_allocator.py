import os
import platform
import subprocess
import sys

import pytest

# In a process of its own, since the setting can't be undone.
PAGES_FAULTED_AGAIN = """
import resource
from rlvlm.workers.runtime.allocator import keep_freed_memory

keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="for glibc")
@pytest.mark.parametrize("own", [{}, {"MALLOC_MMAP_MAX_": "65536"}], ids=["kept", "user's"])
def test_freed_memory_is_used_again_unless_the_user_has_set_the_allocator(own):
    command = [sys.executable, "-c", PAGES_FAULTED_AGAIN]
    faults = int(subprocess.check_output(command, env=os.environ | own))
    assert (faults >= 2**27 / 2**21) == bool(own)  # Even huge pages would take so many.


MIB_HELD = """
import queue, psutil
from rlvlm.workers.runtime.allocator import keep_freed_memory, return_memory_when_short

shares, asked, process = queue.Queue(), queue.Queue(), psutil.Process()
keep_freed_memory()
return_memory_when_short(lambda: asked.put(None) or shares.get())
asked.get()
before = process.memory_info().rss
b"x" * 2**27
for share in (0.5, 0.9):
    shares.put(share)
    asked.get()
    print((process.memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="for glibc")
def test_freed_memory_is_returned_only_when_the_machine_is_short_of_it():
    with_room, when_short = map(
        int, subprocess.check_output([sys.executable, "-c", MIB_HELD]).split()
    )
    assert with_room > 100 and when_short < 20
