"""The site holds docs/ alone, so a link to another file of the repository is shown there as that file's path."""

import re
from typing import Any

LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, **_: Any) -> str:
    return LINK_OUT_OF_DOCS.sub(as_path, markdown)


def as_path(link: re.Match[str]) -> str:
    text, path = link.groups()
    return f"`{path}`" if path.endswith(text.strip("`")) else f"{text} (`{path}`)"
