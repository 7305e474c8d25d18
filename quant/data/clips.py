"""Frames that are spread over a video or an animated image."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.extras import import_extra
from ...runtime.images import MAX_PIXELS, UnreadableError, open_image, upright_pixels
from ...runtime.layer import Array
from .subset import spread

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp"}
)
CLIP_SUFFIXES = VIDEO_SUFFIXES | {".gif"}

# With this many key frames, a video is so long that the frames between them are not worth decoding.
_ENOUGH_KEY_FRAMES = 64


class ClipFrame(NamedTuple):
    number: int
    pixels: Array


def is_animated(path: Path) -> bool:
    with open_image(path) as image:
        return getattr(image, "is_animated", False)


def read_frames(
    path: Path, count: int, *, alpha: bool = False, consecutive: bool = False
) -> Iterator[ClipFrame]:
    """At most `count` upright RGB frames, spread over the clip, or `consecutive` from its start."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        yield from _video_frames(path, count, consecutive)
        return
    with open_image(path) as image:
        total = getattr(image, "n_frames", 1)
        for number in spread(min(total, count) if consecutive else total, count):
            image.seek(number)
            yield ClipFrame(number, upright_pixels(image, alpha=alpha))


def _video_frames(path: Path, count: int, consecutive: bool) -> Iterator[ClipFrame]:
    av = import_extra("av", "video", f"{path}: reading a video")
    try:
        # As a file object, so that a name with a colon is not taken for a URL.
        with path.open("rb") as file, av.open(file) as container:
            # Headers often lack or misstate the length, and counting packets decodes nothing.
            is_key = [packet.is_keyframe for packet in container.demux(video=0) if packet.size]
        with path.open("rb") as file, av.open(file) as container:
            stream = container.streams.video[0]
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise UnreadableError(f"{path}: its frames are over {MAX_PIXELS:,} pixels")
            stream.codec_context.thread_type = "AUTO"
            numbers = list(range(len(is_key)))
            if consecutive:
                numbers = numbers[:count]
            elif sum(is_key) >= min(count, _ENOUGH_KEY_FRAMES):
                stream.codec_context.skip_frame = "NONKEY"
                numbers = np.flatnonzero(is_key).tolist()
            wanted, found = set(spread(len(numbers), count)), 0
            for position, frame in enumerate(islice(container.decode(stream), len(numbers))):
                if position in wanted:
                    found += 1
                    # Phones store an upright video on its side, and say how to turn it.
                    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    yield ClipFrame(numbers[position], pixels)
    except (av.FFmpegError, OSError) as error:
        raise UnreadableError(f"{path}: cannot read this video: {error.strerror}") from None
    except IndexError:
        found = 0
    if not found:
        raise UnreadableError(f"{path}: it holds no video frames")
