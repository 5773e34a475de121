"""`python -m agentsched.run WORKLOAD`, the same as `agentsched run WORKLOAD`."""

import sys

from agentsched.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
