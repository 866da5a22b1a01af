"""Importing this loads the mock. A fork server can preload only by importing."""

from tests.support import mock_cuda

mock_cuda.load()
