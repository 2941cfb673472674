"""The GPU performance table. See __main__.py."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Daemons are started as the tests start them.
sys.path.append(str(ROOT / "tests"))
