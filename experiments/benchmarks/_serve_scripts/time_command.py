"""Print the times of running a command, as JSON: `time_command.py COUNT COMMAND...`."""

import json
import subprocess
import sys
import time


def time_s() -> float:
    start_s = time.perf_counter()
    subprocess.run(sys.argv[2:], check=True)
    return time.perf_counter() - start_s


time_s()  # The first imports what the others find loaded.
print(json.dumps([time_s() for _ in range(int(sys.argv[1]))]))
