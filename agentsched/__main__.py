"""`python -m agentsched`, the same as `agentsched`."""

import sys

from agentsched.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
