"""`services`: processes that live as long as their stage, in its worktree."""

import fcntl
import sys

from tests.e2e.loops import crash, endings, marks

GET = f"""#!{sys.executable} -IS
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    print(connection.makefile().read(), end="")
"""
SERVE = f"""#!{sys.executable} -IS
import fcntl, os, socket, sys
ports = open(os.environ["OUT"] + "/ports", "a")
fcntl.flock(ports, fcntl.LOCK_SH)
print(os.environ["PORT"], file=ports, flush=True)
print("serving", flush=True)
with socket.create_server(("127.0.0.1", int(os.environ["PORT"]))) as server:
    while True:
        with server.accept()[0] as connection, open(sys.argv[1], "rb") as page:
            connection.sendall(page.read())
"""


def install(project):
    """`serve FILE` sends the file to whoever connects to $PORT, as `get PORT` does."""
    for name, text in {"get": GET, "serve": SERVE}.items():
        (project.bin / name).write_text(text)
        (project.bin / name).chmod(0o755)


def assert_all_stopped(project):
    with (project.outside / "ports").open() as ports:
        fcntl.flock(ports, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_each_stage_has_its_own_services_on_its_own_files(project):
    install(project)
    project.pipeline("""
        stages:
          edit:
            for_each: [a, b]
            merge: false
            cli: fake
            services: {web: {run: serve README.md, ready: get $PORT}}
            prompt: "[[sh:echo {{ item }} > README.md; get $WEB_PORT]] [[say:seen]]"
            verify: test $(get $WEB_PORT) = {{ item }}
          chain:
            services:
              back-end: serve README.md
              front: get $BACK_END_PORT > $OUT/page; serve $OUT/page
            run: echo $(get $FRONT_PORT) {{ stages.edit.each | map(attribute='text') | join(' ') }}
    """)
    assert project.loom("up").stdout.split() == ["hello", "a", "seen", "b", "seen"]
    assert_all_stopped(project)
    assert "serving" in project.loom("logs", "chain").stdout


def test_services_stop_however_their_stage_ends(project):
    install(project)
    project.pipeline("""
        defaults: {services: {web: serve README.md}}
        stages:
          fails: {run: exit 1}
          slow: {run: sleep 600, timeout: 500ms}
          no-start: {cli: fake, prompt: x, services: {db: echo no such database; exit 3}}
    """)
    assert "no such database" in project.loom("up", code=1).stderr
    ended = endings(project)
    assert (ended["fails"], ended["no-start"]) == ("exit", "service")
    assert ended["slow"] in ("timeout", "service")  # on a busy machine the time runs out while its service starts
    assert project.calls() == []
    assert_all_stopped(project)


def test_the_stages_timeout_ends_the_wait_for_a_service(project):
    project.pipeline("""
        stages:
          never: {run: touch $OUT/ran, timeout: 300ms, services: {web: {run: sleep 600, ready: "false"}}}
    """)
    assert "web" in project.loom("up", code=1).stderr
    assert not (project.outside / "ran").exists()


def test_a_service_outlives_the_engine_with_its_stage(project):
    install(project)
    project.pipeline("""
        stages:
          test: {cli: fake, services: {web: serve README.md}, prompt: "[[sh:hold; get $WEB_PORT]]"}
    """)
    crash(project)
    assert project.loom("up").stdout == "hello\ndone\n"
    assert project.new_calls() == ["test"]
    assert len(marks(project, "ports")) == 1
    assert_all_stopped(project)


def test_what_a_service_writes_counts_as_its_stages_unless_git_ignores_it(project):
    install(project)
    project.write(".gitignore", "*.log\n")
    project.pipeline("""
        stages:
          tidy: {run: "true", writes: [], services: {web: touch web.log; serve README.md}}
          untidy: {run: "true", writes: [], services: {web: touch web.pid; serve README.md}}
    """)
    project.loom("up", code=1)
    assert endings(project) == {"tidy": "succeeded", "untidy": "writes"}
