#!/usr/bin/env python
"""A Megatron checkpoint becomes a Hugging Face model: convert_mcore_to_hf.py SOURCE TARGET"""

import sys

from pppo_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--to=hf", *sys.argv[1:]]))
