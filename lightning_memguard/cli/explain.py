"""``lightning-memguard explain``: the cause of each memory error in a log."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from io import BufferedReader
from typing import cast

from lightning_memguard.diagnosis.explain import Diagnosis, ErrorGroup, explain_log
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
    with _open(args.file) as stream:
        if not (start := stream.peek()):
            print("The input is empty. Errors go to standard error: add 2>&1.", file=sys.stderr)
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise ValueError(f"the input is {what}")
        errors, pointers = explain_log(scan(stream) if start else ())
    if args.json:
        document = {"version": _JSON_VERSION, "errors": [_as_json(*each) for each in errors]}
        remarks = [{"line": line, "text": text} for line, text in pointers.items()]
        print(json.dumps(document | ({"pointers": remarks} if remarks else {}), indent=2))
    else:
        texts = [f"{_place(group)}\n{diagnosis}" for group, diagnosis in errors]
        lines = [f"Line {line}: {text}" for line, text in pointers.items()]
        print("\n\n".join(texts) or "Found no memory error.", *lines, sep="\n")
    return 0 if errors else 1


def _open(file: str) -> BufferedReader:
    if file == "-":
        if sys.stdin.isatty():
            end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
            print(f"Paste the log, then press {end} on an empty line.", file=sys.stderr)
        return cast(BufferedReader, sys.stdin.buffer)
    if " " in file and not os.path.exists(file):
        raise ValueError("no such file. If that is the message itself, pass it on standard input.")
    return open(file, "rb")


def _place(group: ErrorGroup) -> str:
    place = f"Line {group.first.line.number}"
    if group.count > 1:
        place += f", {group.count:,} times in all"
    if ranks := sorted(group.ranks):
        place += f", rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}"
    return place + (f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else "")


def _as_json(group: ErrorGroup, diagnosis: Diagnosis) -> dict[str, object]:
    place = {"line": group.first.line.number, "count": group.count, "ranks": sorted(group.ranks)}
    return {**place, **asdict(diagnosis)}
