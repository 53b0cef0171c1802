"""`drafthead train` for launchers, with the recipes beside this file as `+recipe=NAME`."""

import sys
from pathlib import Path

from eagle.cli import main

if __name__ == "__main__":
    main(["train", "--config-dir", str(Path(__file__).resolve().parent), *sys.argv[1:]])
