"""`truncation: "auto"` drops the oldest of a conversation that does not fit."""

from collections.abc import Iterator
from math import ceil

from moray_coordinator.chat.conversation import Message

# Large steps, so that the next turns fit too, and find this one's prompt in the prefix cache.
_SHARES_DROPPED = (1 / 4, 1 / 2, 3 / 4, 7 / 8, 1)


def shortened(messages: list[Message]) -> Iterator[list[Message]]:
    """Ever shorter. Instructions, the user's last message and the last step stay."""
    steps: list[list[Message]] = []
    for message in messages:
        if message["role"] != "tool" or not steps:  # Results go with their calls.
            steps.append([])
        steps[-1].append(message)
    roles = [step[0]["role"] for step in steps]
    task = max((at for at, role in enumerate(roles) if role == "user"), default=None)
    droppable = [
        at for at, role in enumerate(roles[:-1]) if role not in ("system", "developer") and at != task
    ]
    for count in sorted({ceil(share * len(droppable)) for share in _SHARES_DROPPED} - {0}):
        dropped = set(droppable[:count])
        yield [message for at, step in enumerate(steps) if at not in dropped for message in step]
