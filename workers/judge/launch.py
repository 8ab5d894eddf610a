"""Runs a server's module under a keeper, so that it and all that it starts end with its worker."""

import os
import sys

from rlvlm.workers.user_code.keeper import fork_out_of_rays_reach, fork_under_keeper

if __name__ == "__main__":
    lifeline, *arguments = sys.argv[1:]
    fork_out_of_rays_reach([int(lifeline)])
    fork_under_keeper(int(lifeline))
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rlvlm.workers.judge.serve", *arguments])
