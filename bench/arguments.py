"""The command line that every benchmark starts from."""

import argparse
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    build_dir = ROOT / os.environ.get("PAGED_BUILD_DIR", "build")
    parser.add_argument("--build-dir", type=Path, default=build_dir, help="by default $PAGED_BUILD_DIR, or build")
    return parser
