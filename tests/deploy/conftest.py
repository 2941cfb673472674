import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def tool():
    """`tool("helm", "lint", ...)` gives the output of a command that must succeed. Skips without the program."""

    def run(*command, check=True, **options):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not on PATH; ./dev pytest --full fetches it")
        words = [str(part) for part in command]
        result = subprocess.run(words, capture_output=True, text=True, timeout=3600, check=False, **options)
        assert (result.returncode == 0) == check, f"{words}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
        return result.stdout if check else result.stdout + result.stderr

    return run


@pytest.fixture(scope="session")
def plain_build(build_dir):
    """For tests that a sanitizer's build cannot pass, or would only repeat."""
    if "PAGED_SANITIZE:STRING=\n" not in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("not for a build with sanitizers")
    return build_dir
