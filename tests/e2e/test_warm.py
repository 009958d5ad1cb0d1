"""A forked `loom` behaves as one that really started, so the other tests can rely on it."""

import os
import subprocess

import pytest

from tests.e2e import warm
from tests.e2e.project import LOOM


@pytest.fixture
def unusual_umask(folder):
    for _ in range(2):  # starts both servers first, so that they do not inherit it
        folder.loom("--version")
    usual = os.umask(0o027)
    yield
    os.umask(usual)


@pytest.mark.usefixtures("unusual_umask")
def test_a_stage_has_the_same_surroundings(folder):
    folder.write("inner/loom.yaml", "stages: {a: {run: 'umask; pwd; ulimit -n; env | grep -v ^LOOM_ | sort'}}")
    options = {"cwd": folder.root / "inner", "env": {"ODD": "é \udcff"}}
    forked, real = (folder.loom("up", "--force", real=real, **options).stdout for real in (False, True))
    assert forked == real
    assert forked.startswith(f"0027\n{folder.root / 'inner'}\n")


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["up", "--é\udcff"], 2), (["validate"], 2)])
def test_output_and_exit_code_are_the_same(folder, arguments, code):
    forked, real = (folder.loom(*arguments, code=code, real=real) for real in (False, True))
    assert (forked.stdout, forked.stderr) == (real.stdout, real.stderr)


def test_each_command_masks_the_secrets_of_its_own_environment(folder):
    secret = "open-sesame"
    for env in ({"A_TOKEN": secret}, {"A_TOKEN": secret}, {}, {}):  # twice, since two servers take turns
        assert (secret in folder.loom("validate", "-f", secret, env=env, code=2).stderr) == (not env)


def test_a_variable_that_python_reads_as_it_starts_gets_a_real_start(folder):
    assert "loomfile.cli" in folder.loom("--version", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


def test_a_command_that_hangs_is_killed_and_later_ones_run(folder):
    folder.pipeline("stages: {a: {approve: Go?}}")
    with pytest.raises(subprocess.TimeoutExpired):
        warm.run([LOOM, "up", "--wait"], cwd=folder.root, env=folder.env, timeout=0.3)
    for _ in range(2):
        folder.loom("up", code=3)
