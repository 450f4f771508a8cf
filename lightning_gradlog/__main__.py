"""`python -m lightning_gradlog` is the `gradlog` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
