"""Recognises the errors by which torch reports that a DataLoader worker died."""

import re
import signal
import traceback

# From the SIGCHLD handler, which raises wherever the main thread happens to be, or from a fetch.
_DIED = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\) (is killed by signal|exited)")
_SIGNAL = re.compile(r"is killed by signal: ([A-Za-z ]+)")
_EXIT_CODE = re.compile(r"exited unexpectedly with exit code (\d+)")


def is_worker_death(error: BaseException | None) -> bool:
    """Whether this is torch's report of a dead worker."""
    return isinstance(error, RuntimeError) and _DIED.match(str(error)) is not None


def find_worker_death(error: BaseException) -> RuntimeError | None:
    """The outermost report of a dead worker, in an error or in those that it was raised from."""
    return next((link for link in _chain(error) if is_worker_death(link)), None)


def worker_exit_code(death: RuntimeError) -> int | None:
    """How the worker ended, as ``Process.exitcode`` has it: negative for a signal."""
    for link in filter(is_worker_death, _chain(death)):
        if match := _EXIT_CODE.search(str(link)):
            return int(match[1])
        if match := _SIGNAL.search(str(link)):
            for number in signal.Signals:
                # macOS appends the number, as in "Killed: 9".
                if (signal.strsignal(number) or "").partition(":")[0] == match[1]:
                    return -number
    # No SIGCHLD arrives under forkserver, or once a Trainer has reset the signal handlers at the
    # end of an earlier run. Then only the iterator's Process objects know.
    for frame, _ in traceback.walk_tb(death.__traceback__):
        if frame.f_code.co_name == "_try_get_data":
            for worker in frame.f_locals.get("failed_workers", ()):
                return worker.exitcode  # type: ignore[no-any-return]
    return None


def _chain(error: BaseException | None) -> list[RuntimeError]:
    links: list[BaseException] = []
    while error is not None and not any(error is link for link in links):
        links.append(error)
        error = error.__cause__ or error.__context__
    return [link for link in links if isinstance(link, RuntimeError)]
