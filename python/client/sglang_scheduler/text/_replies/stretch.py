"""The whitespace around a stretch of text or of reasoning."""

from sglang_scheduler.text._replies.fields import Field, Role


class Stretch:
    """Passes on the text between two delimiters as it comes. One thread uses it at a time.

    It holds back whitespace that a delimiter may yet make superfluous.
    """

    def __init__(
        self, field: Field | None, *, follows_field: bool, joins: bool, may_strip: bool = True
    ) -> None:
        """Pass `joins` if an earlier stretch of the same role has shown something."""
        self.role = field.role if field else Role.MARKUP
        self.is_blank = True
        self.strips = field is None or (
            may_strip and (field.content.strips or self.role is Role.REASONING)
        )
        self.drops_lead = follows_field or self.strips
        self._join = field.join if field and joins else ""
        self._held: list[str] = []

    def write(self, text: str) -> str:
        """Return what may be shown now."""
        if not (self.is_blank or self.strips):
            return text
        solid = text.rstrip()
        if not solid:
            self._held.append(text)
            return ""
        shown = solid if self.strips else text
        tail = text[len(shown) :]
        if self._held:
            shown = "".join(self._held) + shown
            self._held.clear()
        if tail:
            self._held.append(tail)
        if self.is_blank:
            self.is_blank = False
            return self._join + (shown.lstrip() if self.drops_lead else shown)
        return shown

    def skip(self, text: str) -> None:
        """Take text that the prompt has already shown."""
        self.write(text)
        self._held.clear()

    def rest(self) -> str:
        """Return what is still to be shown when the reply ends."""
        return "" if self.drops_lead else "".join(self._held)
