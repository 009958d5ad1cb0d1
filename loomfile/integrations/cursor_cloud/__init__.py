"""Cursor's cloud agents, over the REST API v1 as documented. It has not been run against the service.

To the engine this is one more CLI. `adapter` launches `driver` in the stage's worktree and reads the JSON lines that
it prints. Only the driver's process does I/O or imports httpx.
"""

from loomfile.integrations.cursor_cloud.adapter import CursorCloud

ADAPTER = CursorCloud()
