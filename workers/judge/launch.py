"""Runs a Python module as a process that ends, with all that it starts, when its parent does."""

import os
import sys

from rlvlm.workers.hosting.family import start_guard

if __name__ == "__main__":
    start_guard(None)
    os.execv(sys.executable, [sys.executable, "-P", "-m", *sys.argv[1:]])
