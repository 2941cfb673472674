"""Our templates and reply parser, through the program built from tests/text/template_driver.c."""

from pathlib import Path
from typing import Any

from support.driver import Driver


class TemplateDriver(Driver):
    def __init__(self, build_dir: Path) -> None:
        super().__init__(build_dir, "text_template_driver")

    def ask(self, **request: Any) -> dict[str, Any]:
        """The answer has either "text" or "error". Fields that are None are left out."""
        return self.exchange({key: value for key, value in request.items() if value is not None})
