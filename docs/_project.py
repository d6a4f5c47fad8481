"""`import _project` lets a script in this directory import the files of its own clone."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
