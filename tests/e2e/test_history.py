def test_past_runs_can_be_read_and_are_never_rewritten(either):
    either.pipeline("""
        stages:
          think: {cli: fake, prompt: "[[sh:echo one > out.txt]] [[say:one]]"}
          test: {needs: think, run: "echo saw {{ stages.think.text }}; test {{ stages.think.text }} = one"}
    """)
    assert either.json("history")["runs"] == []
    either.loom("up")
    first = (either.root / ".loom/loom/current").resolve()
    recorded = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    either.loom("up")
    either.loom("run", "--stage", "test")
    either.edit("echo one > out.txt]] [[say:one", "echo two > out.txt]] [[say:two")
    either.loom("up", code=1)
    either.loom("down")
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == recorded

    history = either.json("history")
    runs = [(run["status"], run["ran"], run["reused"]) for run in history["runs"]]
    assert runs == [("failed", 2, 0), ("succeeded", 1, 1), ("succeeded", 0, 2), ("succeeded", 2, 0)]
    assert all(run["seconds"] > 0 and "usage" in run for run in history["runs"])
    assert {name: stage["runs"] for name, stage in history["stages"].items()} == {"think": 2, "test": 3}
    assert first.name in either.loom("history").stdout

    assert either.statuses("--run", first.name) == {"think": "succeeded", "test": "succeeded"}
    assert either.show("think", "--run", first.name[-9:])["text"] == "one"
    assert "+one" in either.loom("diff", "--run", first.name).stdout
    assert either.loom("logs", "test", "--run", history["runs"][2]["run"]).stdout == "saw one\n"
    assert "no run `nonesuch`" in either.loom("status", "--run", "nonesuch", code=2).stderr
