"""Runs a script from a process that is itself small, as a child's peak memory starts at its parent's."""

import os
import sys
import time

started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp("bash", ["bash", "-o", "pipefail", "-ec", sys.argv[2]], os.environ), 0)
with open(sys.argv[1], "w") as result:
    result.write(f"{time.perf_counter() - started} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
