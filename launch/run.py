"""`fscil run` as a script: python launch/run.py --config=configs/mini.py"""

import sys

from fscil_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
