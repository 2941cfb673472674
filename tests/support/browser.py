"""Chromium, driven through the few WebDriver commands that the tests need."""

import base64
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.daemon import wait_until
from support.servers import free_port, listening

ENTER = "\ue007"
# The sandbox cannot start as root, and only our own pages are opened.
ARGUMENTS = ["--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]


def command(url: str, body: object = None, method: str = "POST") -> Any:
    request = urllib.request.Request(url, json.dumps(body or {}).encode(), method=method)
    try:
        with urllib.request.urlopen(request if method != "GET" else url, timeout=300) as response:
            return json.load(response)["value"]
    except urllib.error.HTTPError as error:
        raise AssertionError(json.load(error)["value"]["message"]) from None


class Browser:
    def __init__(self, session: str) -> None:
        self.session = session

    def open(self, url: str) -> None:
        command(f"{self.session}/url", {"url": url})

    def evaluate(self, expression: str, *arguments: object) -> Any:
        return command(f"{self.session}/execute/sync", {"script": f"return {expression}", "args": arguments})

    def _element(self, selector: str) -> str:
        (identifier,) = command(f"{self.session}/element", {"using": "css selector", "value": selector}).values()
        return f"{self.session}/element/{identifier}"

    def click(self, selector: str) -> None:
        command(f"{self._element(selector)}/click")

    def type(self, selector: str, text: str) -> None:
        command(f"{self._element(selector)}/value", {"text": text})

    def texts(self, selector: str) -> list[str]:
        """Of the elements that can be seen."""
        visible = "[...document.querySelectorAll(arguments[0])].filter((element) => element.checkVisibility())"
        return list(self.evaluate(f"{visible}.map((element) => element.textContent)", selector))

    def expect(self, selector: str, *texts: str) -> None:
        try:
            wait_until(lambda: self.texts(selector) == list(texts), selector, 60)
        except TimeoutError:
            raise AssertionError(f"{selector} shows {self.texts(selector)}, not {texts}") from None

    def console(self) -> list[str]:
        """What has been logged since the last call."""
        return [entry["message"] for entry in command(f"{self.session}/se/log", {"type": "browser"})]

    def devtools(self, name: str, **parameters: object) -> Any:
        return command(f"{self.session}/goog/cdp/execute", {"cmd": name, "params": parameters})

    def resize(self, width: int, height: int) -> None:
        self.devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )

    def screenshot(self) -> bytes:
        return base64.b64decode(command(f"{self.session}/screenshot", method="GET"))


@contextmanager
def chromium(log: Path) -> Iterator[Browser]:
    port = free_port()
    wishes = {"goog:chromeOptions": {"args": ARGUMENTS}, "goog:loggingPrefs": {"browser": "ALL"}}
    with listening(["chromedriver", f"--port={port}"], port, log):
        sessions = f"http://127.0.0.1:{port}/session"
        session = f"{sessions}/{command(sessions, {'capabilities': {'alwaysMatch': wishes}})['sessionId']}"
        try:
            yield Browser(session)
        finally:
            command(session, method="DELETE")
