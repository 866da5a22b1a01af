from tests.recovery.conftest import _quick  # noqa: F401
