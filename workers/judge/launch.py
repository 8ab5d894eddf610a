"""Runs a server's module as a process that ends, with all that it starts, when its parent does."""

import os
import sys

from rlvlm.workers.hosting.family import start_guard

if __name__ == "__main__":
    start_guard(None)
    command = [sys.executable, "-P", "-m", "rlvlm.workers.judge.serve", *sys.argv[1:]]
    os.execv(sys.executable, command)
