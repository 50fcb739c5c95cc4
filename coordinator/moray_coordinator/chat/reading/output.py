"""Gathers the many small pieces that readers write, and hands them over as parts."""

import secrets

from moray_coordinator.chat.parts import Kind, Part, Parts


class Output:
    def __init__(self) -> None:
        self.calls = 0
        self._new: list[tuple[Part, list[str]]] = []

    def add(self, kind: Kind, text: str) -> None:
        if self._new and self._new[-1][0].kind == kind:
            self._new[-1][1].append(text)
        elif text:
            self._new.append((Part(kind, "", self.calls - 1 if kind == "call" else 0), [text]))

    def start(self, name: str) -> None:
        self._new.append((Part("call", "", self.calls, f"call_{secrets.token_hex(12)}", name), []))
        self.calls += 1

    def write(self, arguments: str) -> None:
        self.add("call", arguments)

    def move_to(self, parts: Parts) -> None:
        for part, pieces in self._new:
            part.text = "".join(pieces)
            if part.id:
                parts.append(part)
            else:
                parts.add(part.kind, part.text, part.index)
        self._new.clear()
