from tests.support.frozen_heap import frozen_heap  # noqa: F401
