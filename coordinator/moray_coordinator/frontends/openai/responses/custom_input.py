"""A custom tool takes plain text. To the model it is a function with that text as its one argument."""

import codecs
import json
import re
from contextlib import suppress

from moray_coordinator.chat.reading.loose_json import LooseJson
from moray_coordinator.chat.reading.source import Malformed, Reading, Source

INPUT = "input"

_NOTHING = re.compile("(?!)")


class CustomInput:
    """Takes the text out of the arguments as they come. If they have another shape, they are the text."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        # The two halves of a surrogate pair are escapes of their own.
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._source = Source(self._read)

    def feed(self, arguments: str) -> str:
        self._source.feed(arguments)
        return self._take()

    def end(self) -> str:
        self._source.end(cut=True)
        return self._take()

    def _take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        return text

    def _read(self, source: Source) -> Reading[None]:
        reader, mark = LooseJson(source), source.mark()
        with suppress(Malformed):
            if (yield from source.take("{")):
                yield from source.take_space()
                if (yield from reader.key(lambda text: None)) == INPUT and (yield from source.sees('"')):
                    source.forget()
                    yield from reader.characters(self._unescape)
                    return
        self._pieces.append(source.since(mark))
        yield from source.copy_until(_NOTHING, self._pieces.append)

    def _unescape(self, piece: str) -> None:
        self._pieces.append(
            self._decoder.decode(json.loads(f'"{piece}"').encode("utf-16-le", "surrogatepass"))
        )
