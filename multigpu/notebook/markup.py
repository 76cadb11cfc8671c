"""HTML in which text stays text: whatever is not `Html` already is escaped."""

from __future__ import annotations

from html import escape


class Html(str):
    __slots__ = ()


def joined(*parts: object) -> Html:
    return Html("".join(x if isinstance(x, Html) else escape(str(x)) for x in parts))


def tag(name: str, classes: str, *parts: object, **attributes: object) -> Html:
    given = {"class": classes, **attributes}
    written = "".join(f' {key}="{escape(str(value))}"' for key, value in given.items() if value)
    return Html(f"<{name}{written}>{joined(*parts)}</{name}>")
