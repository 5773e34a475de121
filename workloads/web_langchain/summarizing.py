"""The `extract` and `summarize` tools. Each takes all of a request's pages, so a request needs one worker."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence

import agentsched as ags

from ..html_text import visible_text
from .fetching import Page

SUMMARY_SENTENCES = 3
MAX_SENTENCES = 600
"""LexRank compares all pairs, so a longer page is first reduced to the best sentences of each section."""
MAX_SENTENCE_CHARACTERS = 400

_SECTION_SENTENCES = 100
_MIN_SENTENCE_WORDS = 4  # anything shorter is a heading, a button or a menu entry
_FURNITURE = ("nav", "aside", "footer", "button", "select", "svg")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.) (?![a-z])|(?<=[\u3002\uff01\uff1f])")
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)  # no spaces: one a letter


class Reader:
    """A warm HTML parser and sumy's LexRank. It is also the tokenizer, as sumy's own needs NLTK's data."""

    def __init__(self) -> None:
        _import_sumy()
        from sumy.summarizers.lex_rank import LexRankSummarizer
        from sumy.utils import get_stop_words

        self._lexrank = LexRankSummarizer()
        self._lexrank.stop_words = get_stop_words("english")
        self.summary(visible_text("<p>The first call finishes the imports.</p>"))

    @staticmethod
    def to_words(sentence: str) -> list[str]:
        return _WORD.findall(sentence)

    def summary(self, text: str) -> str:
        """The most central sentences, in the order of the text."""
        sentences = list(dict.fromkeys(_sentences(text)))
        while len(sentences) > MAX_SENTENCES:
            starts = range(0, len(sentences), _SECTION_SENTENCES)
            sentences = [
                one for at in starts for one in self._central(sentences[at : at + _SECTION_SENTENCES])
            ]
        return " ".join(self._central(sentences)) or " ".join(text.split())[:MAX_SENTENCE_CHARACTERS]

    def _central(self, sentences: list[str]) -> list[str]:
        from sumy.models.dom import ObjectDocumentModel, Paragraph, Sentence

        if len(sentences) <= SUMMARY_SENTENCES:
            return sentences
        document = ObjectDocumentModel([Paragraph([Sentence(sentence, self) for sentence in sentences])])
        return list(map(str, self._lexrank(document, SUMMARY_SENTENCES)))


def extract(_: Reader, pages: Sequence[Page]) -> list[str]:
    """What each page says, without its menus."""
    texts = []
    for page in pages:
        try:
            texts.append(visible_text(_decode(page), without=_FURNITURE))
        except ValueError as error:
            raise ags.ToolError(f"{page.url} {error}") from None
        if not _WORD.search(texts[-1]):
            raise ags.ToolError(f"{page.url} holds no text (its scripts are not run)")
    return texts


def summarize(reader: Reader, texts: Sequence[str]) -> list[str]:
    return [reader.summary(text) for text in texts]


def _sentences(text: str) -> Iterator[str]:
    for paragraph in re.split(r"\n\s*\n", text):
        for sentence in _SENTENCE_END.split(" ".join(paragraph.split())):
            for start in range(0, len(sentence), MAX_SENTENCE_CHARACTERS):
                piece = sentence[start : start + MAX_SENTENCE_CHARACTERS].strip()
                if len(Reader.to_words(piece)) >= _MIN_SENTENCE_WORDS:
                    yield piece


def _decode(page: Page) -> str:
    """By the byte order mark, the server's charset, the page's own, UTF-8 or Windows-1252."""
    from bs4.dammit import EncodingDetector

    body, marked = EncodingDetector.strip_byte_order_mark(page.body)
    declared = EncodingDetector.find_declared_encoding(body, is_html=True)
    if declared and declared.startswith("utf"):
        declared = "utf-8"  # a tag that could be read as ASCII is not in UTF-16
    # Servers say Latin-1 by default and browsers read that as Windows-1252, so it is only the last resort.
    named = [one for one in (marked, page.charset, declared) if one and one not in ("iso-8859-1", "latin1")]
    for charset in (*named, "utf-8"):
        with contextlib.suppress(LookupError, ValueError):
            text = body.decode(charset, "replace")
            # A stray byte leaves the charset right. The wrong charset spoils most of what is not ASCII.
            if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
                return text
    return body.decode("cp1252", "replace")


def _import_sumy() -> None:
    # sumy imports NLTK, which imports these wherever they are installed and copes with their absence.
    # LexRank uses none of them, and they would cost each of dozens of workers a second or more.
    hidden = [name for name in ("scipy", "sklearn", "matplotlib", "tkinter") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("sumy.summarizers.lex_rank")
    finally:
        for name in hidden:
            del sys.modules[name]
