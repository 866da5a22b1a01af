"""Lets MkDocs build pages that link to files of the repository, which the site does not hold."""

import logging
import re
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown, page, **_):
    def as_text(link):
        text, path = link.groups()
        if not (_ROOT / path).exists():
            logging.getLogger("mkdocs.hooks").warning("%s: no file %s", page.file.src_uri, path)
        return text if path in text else f"{text} (`{path}`)"

    return _LINK_OUT_OF_DOCS.sub(as_text, markdown)
