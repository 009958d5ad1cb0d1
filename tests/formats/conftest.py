from tests.e2e.conftest import tools  # noqa: F401
