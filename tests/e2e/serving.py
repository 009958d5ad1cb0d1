"""`loom ui` in a scratch project."""

import json

from tests.e2e.project import until


def start_ui(project):
    """Returns the address that it prints."""
    process = project.start("ui", "--json")
    until(lambda: "\n" in process.log.read_text() or process.poll() is not None, "loom ui")
    return json.loads(process.log.read_text().partition("\n")[0])["url"]
