"""Compiles the device's library on first use, in about 15 s, into the ignored `build/` folder."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

# The device implements C++ interfaces that torch changes from one release to the next.
TORCH_RELEASE = "2.13"
SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[2] / "build" / "simulated-cuda"


def _torch_folder():
    """Found without importing torch."""
    return Path(importlib.util.find_spec("torch").origin).parent


def why_unavailable():
    """Why the device cannot be built here, or None if it can."""
    version = importlib.metadata.version("torch")
    if sys.platform != "linux":
        return "the simulated CUDA device needs Linux"
    if not version.startswith(f"{TORCH_RELEASE}."):
        return f"the simulated CUDA device needs torch {TORCH_RELEASE}, not {version}"
    if any((_torch_folder() / "lib").glob("libc10_*")):  # As libc10_cuda.so or libc10_hip.so.
        return "the simulated CUDA device needs a CPU build of torch"
    if shutil.which("g++") is None:
        return "the simulated CUDA device needs g++"
    return None


def library():
    """The path of the library for these sources and this torch."""
    torch = _torch_folder()
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
    links = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if _is_cpp(path)]
    inputs = repr([importlib.metadata.version("torch"), flags, links, sources])
    path = CACHE / f"device-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):  # pytest's workers get here together.
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = ["g++", *flags, SOURCES / "device.cpp", "-o", partial, *links]
            subprocess.run(command, check=True)
            partial.rename(path)
    return path


def _is_cpp(path):
    return path.suffix in (".cpp", ".h")
