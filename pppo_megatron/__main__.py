"""`python -m pppo_megatron`, which is also what torchrun starts."""

import sys

from pppo_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main())
