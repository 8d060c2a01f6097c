"""`python -m fscil_jax`, for when `fscil` is not on the path."""

import sys

from fscil_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
