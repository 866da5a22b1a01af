"""``lightning-memguard explain``: the cause of each memory error in a log."""

import argparse
import json
import sys
from dataclasses import asdict
from io import BufferedReader
from typing import cast

from lightning_memguard.diagnosis.explain import ErrorGroup, Explanation, explain_log
from lightning_memguard.diagnosis.messages import scan

_JSON_VERSION = 1
_RANKS_SHOWN = 8
# Read as text, each of these would be answered with "no memory error".
_NOT_TEXT = {
    b"\x1f\x8b": "compressed; use: gzip -dc FILE | lightning-memguard explain",
    b"BZh": "compressed; use: bzip2 -dc FILE | lightning-memguard explain",
    b"\xfd7zXZ": "compressed; use: xz -dc FILE | lightning-memguard explain",
    b"\x28\xb5\x2f\xfd": "compressed; use: zstd -dc FILE | lightning-memguard explain",
    b"PK\x03\x04": "a zip archive; use: unzip -p FILE | lightning-memguard explain",
    b"\x89PNG": "an image; copy the message as text",
    b"\xff\xd8\xff": "an image; copy the message as text",
    b"%PDF": "a PDF; copy the message as text",
}


def run(args: argparse.Namespace) -> int:
    """Print the errors. Returns 0 if there are any, 1 if not, and 2 for unreadable input."""
    name = "standard input" if args.file == "-" else ascii(args.file)
    try:
        explanation = _read(args.file)
    except OSError as error:
        print(f"lightning-memguard explain: cannot read {name}: {_reason(error)}", file=sys.stderr)
        return 2
    print(json.dumps(_as_json(explanation), indent=2) if args.json else _as_text(explanation, name))
    return 0 if explanation.errors else 1


def _read(file: str) -> Explanation:
    if file != "-":
        with open(file, "rb") as stream:
            return _explain(stream)
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Paste the log, then press {end} on an empty line.", file=sys.stderr)
    return _explain(cast(BufferedReader, sys.stdin.buffer))


def _explain(stream: BufferedReader) -> Explanation:
    start = stream.peek()
    if not start:
        print("The input is empty. Errors go to standard error: add 2>&1.", file=sys.stderr)
        return Explanation([], [])
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise OSError(f"it is {what}")
    return explain_log(scan(stream))


def _reason(error: OSError) -> str:
    reason = error.strerror or str(error)
    if " " in str(error.filename) and not isinstance(error, PermissionError | IsADirectoryError):
        return f"{reason}. If that is the message itself, pass it on standard input."
    return reason


def _place(group: ErrorGroup) -> str:
    place = f"Line {group.first.line.number}"
    if group.count > 1:
        place += f", {group.count:,} times in all"
    if ranks := sorted(group.ranks):
        place += f", rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}"
    if len(ranks) > _RANKS_SHOWN:
        place += f" and {len(ranks) - _RANKS_SHOWN} more"
    return place


def _as_text(explanation: Explanation, name: str) -> str:
    errors = [f"{_place(group)}\n{diagnosis}" for group, diagnosis in explanation.errors]
    pointers = [f"Line {line}: {text}" for line, text in explanation.pointers]
    if errors:
        return "\n\n".join(errors + pointers)
    return "\n".join([f"Found no memory error in {name}.", *pointers])


def _as_json(explanation: Explanation) -> dict[str, object]:
    errors = [
        {"line": group.first.line.number, "count": group.count, "ranks": sorted(group.ranks)}
        | asdict(diagnosis)
        for group, diagnosis in explanation.errors
    ]
    document: dict[str, object] = {"version": _JSON_VERSION, "errors": errors}
    if explanation.pointers:
        document["pointers"] = [{"line": line, "text": text} for line, text in explanation.pointers]
    return document
