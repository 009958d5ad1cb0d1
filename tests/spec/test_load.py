"""What a valid file loads as."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from loomfile.model.errors import UsageError
from loomfile.spec.find import find_pipeline
from loomfile.spec.settings import settings
from tests.spec.support import load_file, load_text, mistakes, write


def test_order_waits_and_quotes(tmp_path: Path) -> None:
    pipeline = load_text(
        tmp_path,
        """
        stages:
          last:
            cli: claude
            needs: other
            prompt: "{{ stages.code-review.text }} {{ stages.other.diff }} {{ stages[env.X].text }}"
          code-review: {run: x, if: stages.设计.ok}
          设计: {run: x}
          other: {run: x}
          gate: {approve: Ship?, needs: [other, last], revise: last}
        """,
    )
    assert list(pipeline.nodes) == ["设计", "code-review", "other", "last", "gate"]
    last = pipeline.nodes["last"]
    assert (last.needs, last.waits, last.quotes) == (("other",), ("other", "code-review"), {"code-review"})
    assert pipeline.nodes["gate"].revise == "last"
    assert (last.stage.if_, last.stage.until, last.stage.for_each) == (None, None, None)


def test_inner_stages_make_their_group_wait(tmp_path: Path) -> None:
    nodes = load_text(
        tmp_path,
        """
        stages:
          g:
            for_each: stages.list.text | lines
            until: stages.test.ok and round > 1 and previous.test.ok
            handoff: "{{ stages.test.text }} {{ text }} {{ item }}"
            stages:
              h:
                stages:
                  deep: {needs: plan, run: "echo {{ stages.test.text }} {{ item }} {{ previous.h.ok }}"}
              test: {run: inner}
          plan: {run: x}
          list: {run: x}
          test: {run: "echo {{ stages.g.each[0].stages.h.stages.deep.text }}"}
        """,
    ).nodes
    assert set(nodes["g"].waits) == {"list", "plan"}
    assert nodes["g.h"].waits == ("test",)
    assert (nodes["g.h.deep"].needs, nodes["g.h.deep"].waits) == (("plan",), ())


def test_defaults(tmp_path: Path) -> None:
    nodes = load_text(
        tmp_path,
        """
        defaults:
          cli: claude
          model: opus
          timeout: 5m
          cwd: top
          env: {A: a, B: b}
          flags: {max_turns: 5, verbose: true}
          outputs: {n: integer}
          parallel: 2
        stages:
          agent: {prompt: p, model: null, env: {B: null, C: c}, flags: {max_turns: 9}, schema: {type: array}}
          gate: {approve: q}
          g: {env: {A: group}, cwd: sub, stages: {shell: {run: x}}}
        """,
    ).nodes
    agent, gate, group, shell = (settings(node, {}) for node in nodes.values())
    assert (agent.cli, agent.model, agent.timeout, agent.env) == ("claude", None, 300, {"A": "a", "B": None, "C": "c"})
    assert agent.flags == ("--max-turns", "9", "--verbose")
    assert agent.outputs and agent.outputs.schema == {"type": "array"}
    assert gate.timeout is group.timeout is None
    assert (shell.timeout, shell.cli, shell.env, shell.cwd) == (300, "", {"B": "b"}, None)


def test_a_used_file_is_its_own_world(tmp_path: Path) -> None:
    pipeline = load_text(
        tmp_path,
        """
        defaults: {model: outer}
        clis: {mine: {command: [mine]}}
        stages:
          one: {uses: lib/review.yaml, with: {what: 3.10}, until: stages.read.ok}
          two: {uses: lib/review.yaml, with: {what: "{{ stages.one.stages.read.text }}"}}
        """,
        {
            "lib/review.yaml": "vars: {what: }\nstages: {read: {cli: mine, prompt_file: read.md}}",
            "lib/read.md": 'Read {{ vars.what }}. {% include "tone.md" %}',
            "lib/tone.md": "Be kind to {{ vars.what }}.",
        },
    )
    assert list(pipeline.nodes) == ["one", "one.read", "two", "two.read"]
    assert settings(pipeline.nodes["one"], {}).with_ == {"what": "3.10"}
    (tmp_path / "lib/tone.md").write_text("edited while the run is under way")
    read = settings(pipeline.nodes["two.read"], {"vars": {"what": "it"}})
    assert (read.prompt, read.model) == ("Read it. Be kind to it.", None)
    assert {path.name for path in pipeline.own_files} == {"loom.yaml", "review.yaml", "read.md", "tone.md"}


def test_overrides_and_the_digest(tmp_path: Path) -> None:
    main = "stages:\n  a: {cli: claude, prompt_file: a.md, env: {A: a}, writes: [x]}"
    first = load_text(tmp_path, main, {"a.md": "Do it"})
    assert load_text(tmp_path / "elsewhere", f"# note\nx-a: 1\n{main}", {"a.md": "Do it"}).digest == first.digest

    personal = "clis: {my: {command: [my]}}\ndefaults: {model: m}\nstages: {a: {cli: my}}"
    mine = load_text(tmp_path, main, {"loom.override.yaml": personal})
    assert (settings(mine.nodes["a"], {}).cli, mine.digest) == ("my", first.digest)

    write(tmp_path, {"ci.yaml": "stages: {a: {env: {model: b}, writes: [y]}}"})
    other = load_file(tmp_path / "loom.yaml", tmp_path / "ci.yaml")
    merged = settings(other.nodes["a"], {})
    assert (merged.cli, merged.env, merged.writes) == ("claude", {"A": "a", "model": "b"}, ("y",))
    assert len({first.digest, other.digest, load_text(tmp_path, main, {"a.md": "Other"}).digest}) == 3


def test_config_is_plain_and_loads_again(tmp_path: Path) -> None:
    config = load_text(
        tmp_path,
        """
        x-base: &base {cli: claude, rounds: 2}
        defaults: {model: 3.10}
        stages:
          x-hidden: &more {rounds: 9, effort: high}
          no: {<<: [*base, *more], prompt: p, x-note: 1}
        """,
    ).config
    assert config == {
        "stages": {"no": {"prompt": "p", "cli": "claude", "rounds": 2, "effort": "high", "model": "3.10"}}
    }
    assert load_text(tmp_path, yaml.safe_dump(config)).config == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_crlf(tmp_path: Path, encoding: str) -> None:
    text = "---\nstages:\n  é:\n    cli: claude\n    prompt_file: p.md\n    verify: |\n      a\n      b\n"
    (tmp_path / "loom.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "p.md").write_bytes("one\r\ntwo ✓\r\n".encode(encoding))
    stage = settings(load_file(tmp_path / "loom.yaml").nodes["é"], {})
    assert (stage.prompt, stage.verify[0].code) == ("one\ntwo ✓\n", "a\nb\n")


def test_a_long_chain_and_a_long_cycle(tmp_path: Path) -> None:
    chain = {f"s{n}": {"run": f"echo {{{{ stages.s{n + 1}.text }}}}"} for n in range(3000)}
    pipeline = load_text(tmp_path, json.dumps({"stages": {**chain, "s3000": {"run": "x"}}}))
    assert list(pipeline.nodes) == [f"s{n}" for n in range(3000, -1, -1)]
    (cycle,) = mistakes(tmp_path, json.dumps({"stages": {**chain, "s3000": {"run": "x", "needs": "s0"}}}))
    assert cycle.message.endswith("s2999 → s3000 → s0")


def test_finding_the_file(tmp_path: Path) -> None:
    write(tmp_path, {"loom.yaml": "", "repo/.git": "", "repo/a/b/c": ""})
    with pytest.raises(UsageError, match=r"There is no loom\.yaml"):
        find_pipeline(tmp_path / "repo/a/b")
    write(tmp_path, {"repo/loom.yml": ""})
    assert find_pipeline(tmp_path / "repo/a/b") == tmp_path / "repo/loom.yml"
    write(tmp_path, {"repo/loom.yaml": ""})
    with pytest.raises(UsageError, match="Both"):
        find_pipeline(tmp_path / "repo")


@pytest.mark.parametrize(("module", "spared"), [("find", "yaml pydantic jinja2"), ("load", "jinja2 jsonschema dotenv")])
def test_imports_stay_light(module: str, spared: str) -> None:
    code = f"import sys, loomfile.spec.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {*loaded} & {*spared.split()}
