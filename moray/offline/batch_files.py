"""Reads a file of OpenAI's batch requests, and keeps the file of their results.

A row is added as soon as it is known. Its id holds its line's number and checksum and the model's mark,
which is all that a later run needs to carry on.
"""

import fcntl
import io
import json
import os
import re
import shutil
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from moray_worker.contract.errors import StartupError, as_startup_error

MAX_LINE_CHARACTERS = 16 * 2**20
_ROW_START = b'{"id":"batch_req_'
_ROW = re.compile(re.escape(_ROW_START) + rb'(\d{1,12})_([0-9a-f]{8})_(\w{1,80})",')
_NO_ROW = -1


class Line(NamedTuple):
    number: int
    text: str  # Cut just past the limit, if it is longer.
    checksum: int


def read_lines(path: Path) -> Iterator[Line]:
    """Those that are not blank."""
    with as_startup_error(OSError, UnicodeError, saying=f"cannot read {path}"):
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a file, since it is read twice")
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])  # It knows every byte-order mark.
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                rest = text
                while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE_CHARACTERS + 1)
                text = text.strip("\ufeff \t\n") if rest is text else text  # Joined files keep their marks.
                if text:
                    yield Line(number, text, zlib.crc32(text.encode(errors="backslashreplace")))


class Results:
    """It holds 12 bytes for each line."""

    def __init__(self, path: Path, lines: Iterator[Line], model_mark: str) -> None:
        self.path, self.model_mark = path, model_mark
        self.lines = self.rows = 0
        self._checksums, self._places = array("I"), array("q")
        for line in lines:
            blanks = line.number - len(self._checksums)
            self._checksums.extend([0] * blanks + [line.checksum])
            self._places.extend([_NO_ROW] * (blanks + 1))
            self.lines += 1

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise StartupError(f"{self.path} must be a file, so that a run can be resumed")
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._find_rows()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise StartupError(f"another run is writing {self.path}") from None
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def lacks(self, line: Line) -> bool:
        if not self._is_known(line.number, line.checksum):
            raise StartupError(f"line {line.number} of the input has changed since the run began")
        return self._places[line.number] == _NO_ROW

    def add(self, line: Line, fields: bytes) -> None:
        """`fields` are the members of a JSON object, all but its id."""
        place = self._file.seek(0, os.SEEK_END)
        name = f"{line.number}_{line.checksum:08x}_{self.model_mark}"
        self._file.write(b'%s%s",%s}\n' % (_ROW_START, name.encode(), fields))
        self._file.flush()
        self._places[line.number] = place
        self.rows += 1

    def put_in_order(self) -> None:
        """That of the input. The file is whole at every moment."""
        target = self.path.resolve()
        ordered = target.with_name(f".{target.name}.ordering")
        try:
            with ordered.open("wb") as file:
                for place in self._places:
                    if place != _NO_ROW:
                        self._file.seek(place)
                        file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, ordered)
            ordered.replace(target)
        finally:
            ordered.unlink(missing_ok=True)

    def _is_known(self, number: int, checksum: int) -> bool:
        return number < len(self._checksums) and self._checksums[number] == checksum

    def _find_rows(self) -> None:
        place = self._file.seek(0)
        for row in self._file:
            if not row.endswith(b"\n") and _ROW_START.startswith(row[: len(_ROW_START)].rstrip(b"\0")):
                self._file.truncate(place)  # The last run ended in the middle of it.
                return
            match = _ROW.match(row)
            if not match or not self._is_known(int(match[1]), int(match[2], 16)):
                raise StartupError(
                    f"{self.path} holds something other than this input's results; "
                    "remove it, or name another file"
                )
            if (mark := match[3].decode()) != self.model_mark:
                raise StartupError(
                    f"{self.path} holds results from other weights, or another config, tokenizer, template "
                    f"or defaults ({mark}, and this model is {self.model_mark}); to finish it, "
                    "give the model and flags that began it, or name another output file to start afresh"
                )
            self.rows += self._places[int(match[1])] == _NO_ROW
            self._places[int(match[1])] = place
            place += len(row)
