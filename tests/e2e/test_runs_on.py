"""What `runs_on` does before any cluster is needed. tests/integrations/ray has the rest."""

import pytest

ON_RAY = "stages:\n  first: {run: touch $OUT/ran}\n  away: {needs: first, runs_on: ray, run: echo away}\n"


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("Ray", "Did you mean `ray`?"),
        ("ubuntu-latest", "must be local, ray or"),
        ("{cpus: 2}", "must be local, ray or"),
        ("{ray: 2}", "a map under `ray`"),
        ("{ray: {cpu: 2}}", "Did you mean `cpus`?"),
        ("{ray: {cpus: 0}}", "a whole number, or a fraction of 1"),
        ("{ray: {cpus: 1.5}}", "a whole number, or a fraction of 1"),
        ("{ray: {memory: 4}}", "with a unit"),
        ("{ray: {resources: [GPU]}}", "as a map"),
        ("{ray: {resources: {CPU: 2}}}", "Set `cpus`"),
        ("{ray: {wait: soon}}", "a duration"),
    ],
)
def test_a_mistake_is_named(project, value, said):
    project.pipeline(f"stages:\n  it: {{run: 'true', runs_on: {value}}}\n")
    assert said in project.loom("validate", code=2).stderr


def test_it_is_written_as_people_write_it_and_checked_once_rendered(project):
    project.pipeline("""
        vars: {cpus: many}
        defaults: {runs_on: {ray: }}
        stages:
          a: {run: "true", runs_on: {ray: {memory: 4Gi, cpus: 0.5, resources: {GPU: 1}, wait: 10m}}}
          b: {run: "true", runs_on: {ray: {memory: 1.5 GB}}}
          c: {run: "true", runs_on: {ray: {memory: 512m, cpus: "{{ vars.cpus }}"}}}
          d: {approve: "Go?"}
    """)
    project.loom("validate")
    assert "once rendered, `runs_on` must be given a whole number" in project.loom("up", "c", code=1).stderr


def test_without_the_extra_nothing_starts(project):
    (project.home / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    project.env["PYTHONPATH"] = str(project.home)
    project.pipeline(ON_RAY)
    assert "needs the `ray` extra" in project.loom("up", code=2).stderr
    assert not (project.outside / "ran").exists()
    assert "needs the `ray` extra" in project.loom("doctor", code=None).stdout
    project.write("loom.override.yaml", "stages: {away: {runs_on: local}}\n")
    assert project.loom("up").stdout.strip() == "away"
    (project.root / "loom.override.yaml").unlink()
    project.loom("check")


def test_in_place_it_is_refused(folder):
    folder.pipeline(ON_RAY)
    assert "both in place and on a cluster" in folder.loom("up", code=2).stderr
    assert not (folder.outside / "ran").exists()


def test_a_rehearsal_stays_here(project):
    project.pipeline(ON_RAY)
    project.write("replies.yaml", "first: real\naway: real\n")
    done = project.loom("up", "--rehearse", "replies.yaml", env={"RAY_ADDRESS": "127.0.0.1:1"})
    assert done.stdout.strip() == "away"
    assert "runs every stage on this machine" in done.stderr
