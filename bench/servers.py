"""Times `loom mcp` and `loom ui` as their clients see them, on a project's latest run."""

import json
import subprocess
import time
import urllib.request

from mcp import Client, StdioServerParameters

from loomfile.integrations.web.overview import stage_id

TIMES = 5


async def mcp_times(loom, folder, env):
    began = time.perf_counter()
    async with Client(StdioServerParameters(command=loom, args=["mcp"], env=env, cwd=folder)) as client:
        taken = {"start-up": [time.perf_counter() - began]}
        for tool, arguments in (("status", {}), ("show", {"stage": "edit"}), ("logs", {}), ("diff", {}), ("plan", {})):
            for _ in range(TIMES):
                began = time.perf_counter()
                result = await client.call_tool(tool, arguments)
                taken.setdefault(f"`{tool}`", []).append(time.perf_counter() - began)
                if result.is_error:
                    raise RuntimeError(result.content)
    return {work: min(seconds) for work, seconds in taken.items()}


def page_times(loom, folder):
    """First requests, which no cache has seen."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    began = time.perf_counter()
    with subprocess.Popen(
        [loom, "ui", "--json"], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        try:
            address = json.loads(server.stdout.readline())["url"]
            taken = {"start-up": time.perf_counter() - began}

            def get(work, path):
                began = time.perf_counter()
                with direct.open(address + path) as response:
                    data = json.load(response)
                taken[work] = time.perf_counter() - began
                return data

            run = get("the list of runs", "runs")["here"]
            get("a run", f"run?run={run}")
            get("a stage", f"stage?run={run}&stage={stage_id('edit')}")
        finally:
            server.terminate()
    return taken
