"""Takes the README's picture of the status page, after a minute of load on a real model. Needs a quiet machine.

PYTHONPATH=tests python -m bench.status_picture docs/status-page.png
"""

import subprocess
import tempfile
import time
from pathlib import Path

from bench.arguments import new_parser
from support.browser import ENTER, Browser, chromium
from support.daemon import Daemon, wait_until

SERVE = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--kv-cache-tokens=12288", "--block-size=16", "--max-num-seqs=8"]
GREEDY = '--override-generation-config={"temperature": 0}'
LOAD = ["--max-concurrency=11", "--input-len=24", "--output-len=48", "--random-range-ratio=0.7"]
PREFIXES = ["--random-prefix-len=96", "--num-prefixes=2"]
LOAD_SECONDS = 66


def take_picture(browser: Browser, daemon: Daemon, program: Path) -> bytes:
    browser.resize(1200, 676)
    browser.open(daemon.url)
    browser.expect("#state", "ready")
    browser.type("#message", "Why does a cache make a computer faster? Answer briefly." + ENTER)
    wait_until(lambda: browser.texts("#transcript .faint"), "the reply", 120)
    with subprocess.Popen([str(program), "bench", "--url", daemon.url, *LOAD, *PREFIXES]) as load:
        try:
            time.sleep(LOAD_SECONDS)
            return browser.screenshot()
        finally:
            load.terminate()


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as logs,
        chromium(Path(logs, "browser")) as browser,
        Daemon(options.build_dir, [*SERVE, GREEDY], Path(logs, "daemon")) as daemon,
    ):
        options.picture.write_bytes(take_picture(browser, daemon, options.build_dir / "bin/paged"))


if __name__ == "__main__":
    main()
