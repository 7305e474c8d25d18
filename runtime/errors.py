"""The errors that a user can cause. Commands print them without a traceback."""

import difflib
from collections.abc import Iterable


class NcnnqError(Exception):
    """Something that the user can mend. The message names the file, line or layer."""


class ModelError(NcnnqError):
    """A model is malformed, or cannot do what is asked of it."""


class DataError(NcnnqError):
    """An image, array, list, table or argument is not what the job needs."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A message suffix that offers the choice nearest to a mistyped word, if any is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def choose(what: str, word: str, choices: Iterable[str]) -> str:
    """The one of `choices` that `word` spells, in any case."""
    by_spelling = {choice.lower(): choice for choice in choices}
    spelling = str(word).strip().lower()
    if spelling not in by_spelling:
        raise DataError(
            f"{what} must be one of {', '.join(by_spelling.values())}, "
            f"not {word!r}{suggestion(spelling, by_spelling)}"
        )
    return by_spelling[spelling]


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
