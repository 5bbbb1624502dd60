#!/usr/bin/env python
"""A Hugging Face model becomes a Megatron checkpoint: convert_hf_to_mcore.py SOURCE TARGET"""

import sys

from pppo_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--to=mcore", *sys.argv[1:]]))
