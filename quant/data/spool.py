"""Arrays that can be had only once, kept on disk so that memory stays flat."""

import io
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import DataError
from ...runtime.layer import Array


@dataclass(frozen=True)
class SpooledArray:
    file: Path
    # Keeps the folder for as long as any sample needs it.
    spool: "Spool"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.load(self.file)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine cannot see this one's temporary folder.
        return np.asarray, (np.load(self.file),)


class Spool:
    def __init__(self) -> None:
        self.count = 0

    @cached_property
    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="ncnnq-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def keep(self, array: Array) -> SpooledArray:
        self.count += 1
        # Saved straight to a file, NumPy would not say why a write fell short.
        content = io.BytesIO()
        np.save(content, array)
        try:
            file = self.folder / f"{self.count}.npy"
            file.write_bytes(content.getbuffer())
        except OSError as error:
            raise DataError(
                f"{tempfile.gettempdir()}: cannot keep the samples in this temporary folder: "
                f"{error.strerror}. Free some room, or set TMPDIR to another folder."
            ) from None
        return SpooledArray(file, self)
