"""Compiles the mock on first use, in about 20 s, into the ignored `build/` folder."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

# The kernels use C++ interfaces that torch changes between releases.
TORCH_RELEASE = "2.14"
RUNTIME = "libcudart.so.13"
# The driver and NVML are opened by these names. Both are empty, and lead to the runtime.
ALIASES = ("libcuda.so.1", "libnvidia-ml.so.1")
KERNELS = "libkernels.so"

_SOURCES = Path(__file__).parent
_CACHE = _SOURCES.parents[2] / "build" / "mock-cuda"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent  # Found without importing it.
_CUDA = _TORCH.parent / "nvidia" / "cu13"
# The runtime's wheel lacks the crt/ headers, and Triton's has them.
_CRT_HEADERS = _TORCH.parent / "triton" / "backends" / "nvidia" / "include"


def why_unavailable():
    """Why the mock cannot be built here, or None if it can."""
    version = importlib.metadata.version("torch")
    if sys.platform != "linux" or not (_CUDA / "lib" / RUNTIME).exists():
        return "mock CUDA needs pip's CUDA 13 build of torch, on Linux: see `make test-mock`"
    if not version.startswith(f"{TORCH_RELEASE}."):
        return f"mock CUDA needs torch {TORCH_RELEASE}, not {version}: see `make test-mock`"
    if shutil.which("g++") is None:
        return "mock CUDA needs g++"
    return None


def libraries():
    """The folder of the libraries for these sources and this torch."""
    sources = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h"), Path(__file__)])
    inputs = [importlib.metadata.version("torch"), *(path.read_text() for path in sources)]
    folder = _CACHE / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # pytest's workers get here together.
        if not (folder / "done").exists():
            _build(folder)
            (folder / "done").touch()
    return folder


def _build(folder):
    def link(name, *arguments):
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-o", name, f"-Wl,-soname,{name}"]
        subprocess.run([*command, *arguments], cwd=folder, check=True)

    (folder / "stubs.cpp").write_text(_stubs())
    (folder / "versions.map").write_text(f"{RUNTIME} {{ global: *; }};")
    link(
        RUNTIME,
        *(f"-I{_CUDA}/include", "-idirafter", _CRT_HEADERS, "-Wl,--version-script,versions.map"),
        *(_SOURCES / name for name in ("card.cpp", "runtime.cpp", "driver.cpp")),
        "stubs.cpp",
    )
    for alias in ALIASES:
        link(alias, "-Wl,--no-as-needed", f"./{RUNTIME}")
    link(
        KERNELS,
        *("-w", f"-I{_TORCH}/include", _SOURCES / "kernels.cpp"),
        *(f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_cuda", f"./{RUNTIME}"),
    )


def _stubs():
    """Each function of the real runtime, as a weak symbol that fails and prints its name."""
    command = ["nm", "--dynamic", "--defined-only", _CUDA / "lib" / RUNTIME]
    lines = ['extern "C" int mock_missing(const char*);']
    for symbol in subprocess.check_output(command, text=True).splitlines():
        _, kind, name = symbol.partition("@")[0].split()
        # torch registers its kernels as it loads, which may do nothing.
        is_ignored = name.startswith(("__cudaRegister", "__cudaUnregister", "__cudaInitModule"))
        result = "0" if is_ignored else f'mock_missing("{name}")'
        if kind == "T":
            lines.append(f'extern "C" [[gnu::weak]] long {name}() {{ return {result}; }}')
    return "\n".join(lines)
