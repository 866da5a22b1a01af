from tests.end_to_end.conftest import _quick  # noqa: F401
