"""ncnn's releases, which are named by their dates."""

import re

from ..errors import DataError

# The oldest release in which ncnnq's files are tested, and the newest.
OLDEST_RELEASE = 20230816
NEWEST_RELEASE = 20261020
# By default a file needs nothing newer than this, unless its source model does.
DEFAULT_RELEASE = 20241226
SDPA_RELEASE = 20260113
# The last release without weights in blocks, and the first. The sources between them put a tag
# before each packed matrix.
_LAST_WITHOUT_BLOCKS = 20260526
BLOCKS_RELEASE = 20261020


def asked_release(text: str | int | None) -> int | None:
    """None where the user named none."""
    return None if text is None else parse_release(text)


def parse_release(text: str | int | None) -> int:
    """From 20240820, the wheel's 1.0.20240820, or `latest`."""
    if text is None:
        return DEFAULT_RELEASE
    if text == "latest":
        return NEWEST_RELEASE
    match = re.fullmatch(r"(?:1\.0\.)?(20\d\d(?:0[1-9]|1[0-2])[0-3]\d)", str(text).strip())
    if not match:
        raise DataError(f"an ncnn release is a date such as {DEFAULT_RELEASE}, or latest: {text!r}")
    if int(match[1]) < OLDEST_RELEASE:
        raise DataError(f"the oldest ncnn that ncnnq writes for is {OLDEST_RELEASE}, not {text}")
    return int(match[1])


def tags_blocks(text: str | int | None) -> bool:
    """Whether this ncnn reads weights in blocks with tags. None is the first that was released."""
    release = BLOCKS_RELEASE if text is None else parse_release(text)
    if release <= _LAST_WITHOUT_BLOCKS:
        raise DataError(
            f"ncnn {release} cannot run weights in blocks: that takes {BLOCKS_RELEASE}. "
            "For older ones, use `ncnnq quantize` without --weight-bits and --max-size."
        )
    return release < BLOCKS_RELEASE
