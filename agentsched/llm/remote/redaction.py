"""Takes keys and passwords out of what a server or the HTTP library says."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"

_DISTINCT = 12
"""A shorter secret, such as the placeholder key "EMPTY", may be a word that a model has reason to write."""
_MESSAGE_CHARS = 400


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets if secret for spelling in _spellings(secret)}
        ordered = sorted(spellings, key=len, reverse=True)
        self._long = [secret for secret in ordered if len(secret) >= _DISTINCT]
        self._initials = {secret[0] for secret in self._long}
        self._short = [
            re.compile(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])")
            for secret in ordered
            if len(secret) < _DISTINCT
        ]

    def reply(self, text: str) -> str:
        for secret in self._long:
            text = text.replace(secret, HIDDEN)
        return text

    def message(self, text: str) -> str:
        """One line for an error. It is shortened last, or half a key could be left."""
        text = self.reply(text)
        for pattern in self._short:
            text = pattern.sub(HIDDEN, text)
        text = "".join(filter(str.isprintable, " ".join(text.split())))
        return text if len(text) <= _MESSAGE_CHARS else f"{text[:_MESSAGE_CHARS]}..."

    def split(self, text: str) -> tuple[str, str]:
        """For a stream: what is safe to pass on, and the end that the next piece could make a secret."""
        if not self._long:
            return text, ""
        text = self.reply(text)
        for at, char in enumerate(text):
            if char in self._initials and any(secret.startswith(text[at:]) for secret in self._long):
                return text[:at], text[at:]
        return text, ""


def _spellings(secret: str) -> set[str]:
    plain = unquote(secret)
    escaped = json.dumps(plain)[1:-1]
    return {secret, plain, quote(plain), quote(plain, safe=""), escaped, escaped.replace("/", r"\/")}
