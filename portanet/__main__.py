"""`python -m portanet` is the `portanet` command."""

import sys

from portanet.cli import main

if __name__ == "__main__":
    sys.exit(main())
