"""`python -m strategies.launcher` is the `tfdist` command."""

import sys

from strategies.launcher.cli import main

if __name__ == "__main__":
    sys.exit(main())
