"""Runs a function in a real pseudo-terminal, and gives what is left on the screen."""

import fcntl
import os
import re
import struct
import sys
import termios
import threading

from tests.support.isolation import run_isolated

COLUMNS = 120


def _attached(name, function, args):
    os.environ.update(TERM="xterm", COLUMNS=str(COLUMNS))
    terminal = os.open(name, os.O_WRONLY | os.O_NOCTTY)
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    function(*args)
    sys.stdout.flush()


def screen_after(function, *args):
    """The lines that a person would see, scrolled ones included."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, COLUMNS, 0, 0))
    output = bytearray()

    def read():
        while not output.endswith(b"\0"):
            output.extend(os.read(ours, 65536))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        run_isolated(_attached, os.ttyname(theirs), function, args)
    finally:
        os.write(theirs, b"\0")
        reader.join()
        os.close(ours)
        os.close(theirs)
    return _play(output[:-1].decode())


def _play(output):
    """Follows the few codes that progress bars use: return, line feed, up and erase."""
    lines, row, column = [""], 0, 0
    for token in re.findall(r"\x1b\[[\d;?]*[A-Za-z]|.", output, re.DOTALL):
        if token == "\r":
            column = 0
        elif token == "\n":
            row += 1
            lines += [""] * (row + 1 - len(lines))
        elif len(token) == 1:
            lines[row] = lines[row][:column].ljust(column) + token + lines[row][column + 1 :]
            column += 1
        elif token.endswith("A"):
            row = max(row - int(token[2:-1] or 1), 0)
        elif token.endswith("K"):
            lines[row] = "" if token == "\x1b[2K" else lines[row][:column]
    return [line.rstrip() for line in lines if line.strip()]
