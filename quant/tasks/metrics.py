"""What a task reports: its figures, a verdict and warnings."""

from typing import Literal, NamedTuple

Grade = Literal["good", "fair", "poor"]


Unit = Literal["%", "points", "dB", "cosine", "count"]


class Metric(NamedTuple):
    name: str
    title: str
    # None where the samples do not define it, such as the share kept of no boxes.
    value: float | None
    unit: Unit
    # The 95% confidence interval.
    interval: tuple[float, float] | None = None

    def spell(self, value: float | None) -> str:
        forms = {"%": "{:.2f}%", "points": "{:+.2f} points", "dB": "{:.2f} dB", "cosine": "{:.5f}"}
        return "n/a" if value is None else forms.get(self.unit, "{:,.0f}").format(value)

    @property
    def text(self) -> str:
        return self.spell(self.value)

    @property
    def interval_text(self) -> str:
        return "{:.1f} to {:.1f}".format(*self.interval) if self.interval else ""


class Verdict(NamedTuple):
    grade: Grade
    reason: str


class Notice(NamedTuple):
    """A warning. Its name is stable, so that scripts can look for it."""

    name: str
    message: str
