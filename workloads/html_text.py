"""The text that a reader sees in an HTML page."""

import warnings
from collections.abc import Collection

_INVISIBLE_TAGS = ("script", "style", "template", "noscript")
_BLOCK_TAGS = (
    *("address", "article", "aside", "blockquote", "caption", "dd", "details", "div", "dt", "figcaption"),
    *("footer", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "li", "main", "nav", "option", "p"),
    *("pre", "section", "summary", "table", "title", "tr"),
)


def visible_text(html: str, without: Collection[str] = ()) -> str:
    """Blocks come with blank lines between them. The tags in `without` are left out, with all they hold.

    Raises `ValueError` for markup that cannot be parsed.
    """
    from bs4 import BeautifulSoup, ParserRejectedMarkup, Tag
    from bs4.element import PreformattedString

    try:
        with warnings.catch_warnings(action="ignore"):  # advice on XHTML, and on pages that look like a URL
            page = BeautifulSoup(html, "html.parser")
    except ParserRejectedMarkup:
        raise ValueError("cannot be parsed as HTML") from None
    hidden = {*_INVISIBLE_TAGS, *without}
    # A stack, because unclosed <p> and <li> tags nest thousands deep.
    parts: list[str] = []
    pending: list[object] = [page]
    while pending:
        node = pending.pop()
        if isinstance(node, Tag) and node.name not in hidden:
            # Inline tags may sit inside a word, so only blocks, cells and line breaks separate text.
            gap = "\n\n" if node.name in _BLOCK_TAGS else " " if node.name in ("br", "td", "th") else ""
            pending += [gap, *reversed(node.contents), gap]
        elif isinstance(node, str) and not isinstance(node, PreformattedString):  # a comment or a doctype
            parts.append(node)
    return "".join(parts)
