"""Takes keys and passwords out of what a server or the HTTP library says."""

from collections.abc import Iterable

from agentsched.formats.secrets import Secrets, hide, note_keys

_MESSAGE_CHARS = 400


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        keys = set(filter(None, secrets))
        note_keys(keys)
        self._secrets = Secrets(keys)
        self._initials = {secret[0] for secret in self._secrets.long}

    def reply(self, text: str) -> str:
        """Redact a reply.

        A short key, such as the placeholder "EMPTY", is kept: it may be an ordinary word.
        """
        return self._secrets.hide_long(text)

    def message(self, text: str) -> str:
        """Redact an error message to one line.

        It is shortened after redaction, or half a key could remain.
        """
        text = hide(self._secrets.hide(text))
        text = "".join(filter(str.isprintable, " ".join(text.split())))
        return text if len(text) <= _MESSAGE_CHARS else f"{text[:_MESSAGE_CHARS]}..."

    def split(self, text: str) -> tuple[str, str]:
        """Split streamed text into a part that is safe to pass on, and a tail that may begin a secret."""
        if not (long := self._secrets.long):
            return text, ""
        text = self.reply(text)
        for at, char in enumerate(text):
            if char in self._initials and any(secret.startswith(text[at:]) for secret in long):
                return text[:at], text[at:]
        return text, ""
