"""Importing this loads the device. A fork server can preload only by importing."""

from tests.support import simulated_cuda

simulated_cuda.load()
