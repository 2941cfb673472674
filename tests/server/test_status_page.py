"""The page at /. The tests marked `full` open it in Chromium."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.browser import ENTER, chromium
from support.daemon import wait_until
from support.openai_http import COMPLETIONS, whole
from support.scripted_model import write_scripted_model

MARKUP = '<img src=x onerror="document.title=1"><script>alert(2)</script> &amp; **é😀**'
NAME = '<b>"odd"} 7\\ name'
KEY = "sésame"
# The reply is the script whose cue ends the last message.
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("models") / "reciter", {"!": MARKUP}, TEMPLATE)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromedriver"):
        pytest.skip("chromedriver is not on PATH; ./dev pytest --full installs it")
    with chromium(tmp_path_factory.mktemp("browser") / "log") as browser:
        yield browser


def test_it_needs_no_key_holds_no_data_and_loads_nothing_else(serve, tiny_model):
    daemon = serve(tiny_model, "--load-format=dummy", "--api-key=secret", "--served-model-name=unusual")
    page = daemon.get("/")
    assert (page.status, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert page.headers["content-security-policy"].startswith("default-src 'none'; ")
    text = page.body.decode()
    assert not re.search(r"secret|unusual|https?://|@import|url\(", text)
    assert re.findall(r'(?:src|href)="([^"]*)"', text) == ["data:,"]
    assert (
        set(re.findall(r'"((?:vllm|paged):\w+)"', text)) - {name.removesuffix("_sum") for name in daemon.metrics()}
        == set()
    )
    assert daemon.post("/", {}).status == 405


@pytest.mark.full
def test_it_follows_the_load_and_the_pool(browser, serve, tiny_model, pb):
    flags = ["--load-format=dummy", "--threads=1", "--block-size=16", "--kv-cache-tokens=8192", "--max-num-seqs=1"]
    daemon = serve(tiny_model, *flags, "--kv-host-gib=0.01")
    browser.console()
    browser.open(daemon.url)
    browser.expect("#state", "ready")
    browser.expect("#free, #host-tier, #disk-tier", "512", "0 MiB")

    for _ in range(2):
        whole(daemon, COMPLETIONS, prompt="a" * 161, max_tokens=1)
    browser.expect("#finished, #held, #cached, #free, #prefix-hits", "2", "0", "10", "502", "50%")
    assert [len(browser.texts(f"#map .{state}")) for state in ("held", "cached", "free")] == [0, 10, 502]

    call = daemon.inference.Generate(pb.GenerateRequest(prompt="b", n=128, max_tokens=4000, ignore_eos=True))
    with ThreadPoolExecutor() as pool:
        pool.submit(list, call)
        try:
            browser.expect("#running", "1")
            for figure in ("#waiting", "#held", "#output-rate", "#token-gap"):
                wait_until(lambda figure=figure: re.search("[1-9]", browser.texts(figure)[0]), figure)
            assert browser.texts("#map .held")
            assert "L" in browser.evaluate("document.querySelector('#throughput path.first').getAttribute('d')")
        finally:
            call.cancel()
    browser.expect("#running, #waiting", "0", "0")
    assert browser.console() == []  # no error, and nothing that the content security policy stopped

    daemon.stop()
    browser.expect("#state", "unreachable")
    serve(tiny_model, *flags, f"--port={daemon.port}", "--served-model-name=next")
    browser.expect("#model, #state", "next", "ready")


@pytest.mark.full
def test_it_asks_for_the_key_and_shows_what_the_model_says_as_text(browser, serve, reciter):
    daemon = serve(reciter, "--api-key", KEY, "--served-model-name", NAME, "--kv-cache-tokens=1024")
    browser.open(daemon.url)
    browser.expect("#state", "locked")
    assert browser.texts("#live") == []
    browser.type("#key", "wrong" + ENTER)
    wait_until(lambda: any(browser.texts("#login-error")), "the complaint")
    browser.type("#key", KEY + ENTER)
    browser.expect("#model, #state, #free", NAME, "ready", "16")

    browser.type("#message", "<i>say it</i>!" + ENTER)
    browser.expect("#transcript .user, #transcript .assistant, #send", "<i>say it</i>!", MARKUP, "Send")
    assert browser.evaluate("document.querySelectorAll('#transcript p *, #model *').length") == 0
    browser.type("#message", "~" + ENTER)  # fails in the engine
    wait_until(lambda: browser.texts("#transcript .error"), "the error")

    browser.open(daemon.url)
    browser.expect("#state", "ready")  # the tab remembers the key
    browser.click("#forget")
    browser.open(daemon.url)
    browser.expect("#state", "locked")


@pytest.mark.full
def test_it_fits_a_phone(browser, tiny_daemon):
    browser.resize(360, 740)
    browser.open(tiny_daemon.url)
    browser.expect("#state", "ready")
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    browser.devtools("Emulation.clearDeviceMetricsOverride")


@pytest.mark.full
def test_a_daemon_that_only_attends_shows_its_pool_and_says_why_it_cannot_chat(browser, serve, tiny_model):
    browser.open(serve(tiny_model, "--attention-only", "--kv-cache-tokens=1024").url)
    browser.expect("#state, #free", "ready", "16")
    browser.type("#message", "Hello" + ENTER)
    wait_until(lambda: "--attention-only" in "".join(browser.texts("#transcript .error")), "the reason")
