import pytest

from loomfile.process import runner
from tests.process.small_disk import small_disk  # noqa: F401


@pytest.fixture(params=["native", "portable"])
def platform(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """`portable` denies the keeper what only Linux has, and the `setsid` option of posix_spawn."""
    if request.param == "portable":
        denial = (
            "import os, types; from loomfile.process import marks\n"
            "marks.sys = types.SimpleNamespace(platform='darwin')\n"
            "def refuse(*a, **k): raise NotImplementedError\n"
            "os.posix_spawnp = refuse\nmain()"
        )
        monkeypatch.setattr(runner, "_BOOT", runner._BOOT.replace("; main()", "\n" + denial))
