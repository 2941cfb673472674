"""The .deb, the tarball and a clone, each in a Debian that has nothing else."""

from pathlib import Path

import pytest

from support.daemon import Daemon
from support.debian_root import Root
from support.openai_http import CHAT, whole

pytestmark = pytest.mark.full
CHECKOUT = Path(__file__).parents[2]
APT_INSTALL = "apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install"


@pytest.fixture(scope="module")
def packages(plain_build, tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    tool("cpack", "-B", folder, cwd=plain_build)
    return folder


def assert_serves(root, program, tmp_path):
    arguments = ["/model", "--load-format=dummy"]
    with Daemon(root.as_build_dir(tmp_path / "outside", program), arguments, tmp_path / "log") as daemon:
        reply = whole(daemon, CHAT, messages=[{"role": "user", "content": "Hello"}], max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3
        assert ", ready" in root.run(f"{program} status --url {daemon.url}")


def test_the_deb_installs_serves_and_leaves_nothing_behind(packages, tiny_model, tmp_path):
    root = Root.bare(tmp_path / "root", packages=packages, model=tiny_model)
    root.run(f"{APT_INSTALL} /packages/paged_*.deb")
    assert_serves(root, "paged", tmp_path)
    libraries = root.run("ldd $(dpkg -L paged | grep 'libpaged_.*so$'); ldconfig -p")
    assert "not found" not in libraries
    assert "libpaged_client.so.0 (" in libraries
    root.run("test -s /usr/share/man/man1/paged.1*; test -s /usr/lib/systemd/system/paged.service")
    root.run("apt-get -qq -y purge paged")
    assert root.run("find /usr /etc -name '*paged*'") == ""


def test_the_tarball_serves_from_anywhere(packages, tiny_model, tmp_path):
    root = Root.bare(tmp_path / "root", packages=packages, model=tiny_model)
    root.run("mkdir /opt/here; tar -C /opt/here --strip-components=1 -xf /packages/paged-*.tar.gz")
    root.user, root.read_only = "65534:65534", True
    assert_serves(root, "/opt/here/bin/paged", tmp_path)


@pytest.mark.usefixtures("plain_build")
def test_a_clone_installs_itself_and_serves(tool, tiny_model, tmp_path):
    """It holds what has been committed."""
    root = Root.bare(tmp_path / "root", model=tiny_model)
    tool("git", "clone", "--depth=1", CHECKOUT.as_uri(), root.folder / "clone")
    root.run("/clone/dev install; mv /clone /elsewhere")
    assert_serves(root, "paged", tmp_path)
