"""`loom mcp`, through the SDK's own client."""

import json
import re
import sys
from contextlib import asynccontextmanager

import pytest
import trio
from mcp import Client, StdioServerParameters

from loomfile.integrations.mcp.paging import PAGE, page
from tests.e2e.project import LOOM, until

GATED = """
    vars: {word: {description: A word}}
    secrets: PIN
    env_file: .env
    stages:
      build: {run: 'echo {{ vars.word }} | tee made.txt; echo "pin $PIN" >&2'}
      gate: {needs: build, approve: Ship?}
      ship: {needs: gate, run: touch $OUT/shipped}
"""


@pytest.fixture
def project(project):
    yield project
    for run in project.json("ps")["runs"]:
        project.loom("down", run["run"])


class Session:
    def __init__(self, client):
        self.client = client

    async def text(self, tool, error=False, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == error, result.content
        return result.content[0].text

    async def json(self, tool, **arguments):
        return json.loads(await self.text(tool, **arguments))

    async def names(self):
        return {tool.name for tool in (await self.client.list_tools()).tools}


@asynccontextmanager
async def serving(project, *flags, **options):
    server = StdioServerParameters(command=LOOM, args=["mcp", *flags], env=project.env, cwd=project.root)
    async with Client(server, **options) as client:
        yield Session(client)


def test_an_agent_runs_a_pipeline_but_cannot_pass_its_gate(project):
    project.pipeline(GATED)
    project.write(".env", "PIN=hunter-two\n")
    project.write("bad.yaml", "stages: {a: {run: x, needs: b}}")
    word = {"word": "@README.md"}

    async def work():
        async with serving(project) as loom:
            assert not {"approve", "reject"} & await loom.names()
            assert "Unknown tool" in await loom.text("approve", error=True)
            assert await loom.json("validate") == {"valid": True, "stages": ["build", "gate", "ship"]}
            assert "bad.yaml:1:" in await loom.text("validate", file="bad.yaml")
            assert "there is no run `1999`" in await loom.text("status", run="1999", error=True)
            assert "--approve=gate" in await loom.text("start", stages=["--approve=gate"], vars=word, error=True)
            assert "only inside a running stage" in await loom.text("ask", question="Hello?", error=True)
            assert (await loom.json("plan", vars=word))["stages"]["build"]["action"] == "run"

            run = (await loom.json("start", vars=word, approve=["gate"]))["run"]
            status = await loom.json("status", run=run, wait=45)
            assert (status["status"], status["stages"]["gate"]["question"]) == ("waiting", "Ship?")
            assert [each["waiting"] for each in (await loom.json("list_runs"))["runs"]] == [["gate"]]
            assert "gate asks: Ship?" in await loom.text("show", stage="gate")
            assert (await loom.json("show", stage="build"))["text"] == "@README.md"
            assert "+@README.md" in await loom.text("diff", stage="build")
            assert (await loom.text("logs", stage="build")).endswith("--- build: shell stderr\npin ***\n")
            return run

    run = trio.run(work)
    assert not (project.outside / "shipped").exists()
    project.loom("approve")  # the run has outlived the server
    project.loom("attach", run)
    assert (project.outside / "shipped").exists()


def test_an_agent_revises_an_item_by_its_value(project):
    project.pipeline("stages: {x: {for_each: [a.py, b.py], cli: fake, prompt: 'Do {{ item }}.'}}")
    project.loom("up")
    project.new_calls()

    async def work():
        async with serving(project) as loom:
            assert "is not one agent" in await loom.text("revise", stage="x", message="More.", error=True)
            run = (await loom.json("revise", stage="x[b.py]", message="--undo [[say:better]]"))["run"]
            assert (await loom.json("status", run=run, wait=40))["status"] == "succeeded"
            assert (await loom.json("show", stage="x[b.py]"))["text"] == "better"
            await loom.json("revise", stage="x[a.py]", message="More.", run=run)
            await loom.json("status", run=run, wait=40)

    trio.run(work)
    assert project.new_calls() == ["x[0]", "x[1]"]


def test_approving_when_allowed_and_dispatching(project):
    project.pipeline("stages: {gate: {approve: 'Where?', choices: [here, there]}}")
    config = project.home / ".config/loom/config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("clis: {fake: {command: [fake-agent]}}")

    async def work():
        async with serving(project, "--allow-approve", mode="legacy") as loom:
            await loom.text("start")
            await loom.text("status", wait=45)
            assert "asks for a choice" in await loom.text("approve", error=True)
            await loom.text("approve", choice="there")
            assert (await loom.json("status", wait=45))["status"] == "succeeded"
            assert (await loom.json("show", stage="gate"))["outputs"] == {"choice": "there"}

            prompt = "--wait [[sh:seq 9000; touch $OUT/in; sleep 600]]"
            run = (await loom.json("dispatch", prompt=prompt, cli="fake"))["run"]
            while "\n9000\n" not in await loom.text("logs", run=run, offset=-50):
                await trio.sleep(0.05)
            assert project.calls()[0]["prompt"] == prompt
            first = await loom.text("logs", run=run)
            assert f"call again with offset={PAGE}" in first[PAGE:]
            assert "cancelled" in await loom.text("cancel", run=run)
            assert (await loom.json("status", run=run))["status"] == "cancelled"

    trio.run(work)


INSIDE = """
import json, os, pathlib, sys, trio
from mcp import Client, StdioServerParameters

async def work():
    # With no `env`, the SDK passes on only PATH, HOME and the like.
    async with Client(StdioServerParameters(command=sys.argv[1], args=["mcp", "--allow-approve"])) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        question = {"question": "Which?", "choices": ["red", "blue"]}
        early = await client.call_tool("ask", {**question, "wait": 0})
        pathlib.Path(os.environ["OUT"], "asked").touch()
        late = await client.call_tool("ask", question)
        print(json.dumps([tools, *(json.loads(each.content[0].text) for each in (early, late))]))

trio.run(work)
"""


def test_inside_a_stage_it_asks_and_never_approves_though_its_environment_is_stripped(project):
    project.write("client.py", INSIDE)
    project.pipeline(f"stages: {{work: {{run: [{sys.executable}, client.py, {LOOM}]}}}}")
    engine = project.start("up")
    project.wait_for("asked")
    until(lambda: project.loom("approve", "--choice", "blue", code=None).returncode == 0)
    assert engine.wait() == 0
    tools, early, late = json.loads(project.show("work")["text"])
    assert "ask" in tools
    assert not {"approve", "reject"} & set(tools)
    assert (early["answered"], late["answered"], late["choice"]) == (False, True, "blue")


def test_without_the_extra_it_says_how_to_get_it(project):
    project.write("hidden/mcp.py", "raise ModuleNotFoundError(name='mcp')")
    assert "loomfile[mcp]" in project.loom("mcp", code=2, env={"PYTHONPATH": "hidden"}).stderr


@pytest.mark.parametrize("size", [7, 1 << 16])
def test_pages_join_up_to_the_whole(size):
    whole = "".join(f"{number}é🙂" for number in range(9000))
    data = whole.encode()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    read, offset = "", ["0"]
    while offset:
        text = page(chunks, int(offset[0]))
        read += re.sub(r"\A\[cut: .*\]\n|\n\[cut: .*\]\Z", "", text)
        offset = re.findall(r"call again with offset=(\d+)", text)
    assert read == whole
    assert page(chunks, -5).endswith(f"]\n{whole[-5:]}")
