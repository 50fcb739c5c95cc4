"""Sends a request to the replica that has its prefix, unless that replica is overloaded.

Replicas do not report what they cache. The coordinator remembers what it sent to each, and forgets the
oldest of it once that is more than the replica could hold. A wrong guess costs only time.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from moray_coordinator.replicas.link import ReplicaLink
from moray_worker.contract.request import Request

_BLOCK_TOKENS = 64
_MOST_BLOCKS = 2**18
# How far a replica's open requests may exceed those of the least busy one.
_TOLERATED_RATIO = 1.25
_TOLERATED_REQUESTS = 4


class PrefixAffinity:
    def __init__(self) -> None:
        self._sent: WeakKeyDictionary[ReplicaLink, OrderedDict[int, None]] = WeakKeyDictionary()

    def choose(self, links: Sequence[ReplicaLink], request: Request) -> ReplicaLink:
        """The least busy of those that have the most of the prompt and can take it."""
        idlest = min(links, key=_load)
        if len(links) == 1 or request.sampling.skip_prefix_cache or not idlest.info.prefix_cache_tokens:
            return idlest
        blocks = _block_hashes(request)
        able = [link for link in links if link is idlest or not _is_overloaded(link, idlest)]
        chosen = max(able, key=lambda link: (self._blocks_at(link, blocks), -_load(link)))
        self._remember(chosen, blocks)
        return chosen

    def forget(self) -> None:
        self._sent.clear()

    def _blocks_at(self, link: ReplicaLink, blocks: list[int]) -> int:
        sent = self._sent.get(link, ())
        return sum(block in sent for block in blocks)

    def _remember(self, link: ReplicaLink, blocks: list[int]) -> None:
        sent = self._sent.setdefault(link, OrderedDict())
        for block in reversed(blocks):  # So that a prompt is forgotten from its end.
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) > min(link.info.prefix_cache_tokens // _BLOCK_TOKENS, _MOST_BLOCKS):
            sent.popitem(last=False)


def _load(link: ReplicaLink) -> int:
    return len(link.generations)


def _is_overloaded(link: ReplicaLink, idlest: ReplicaLink) -> bool:
    would_queue = _load(link) >= link.info.max_num_seqs and _load(idlest) < idlest.info.max_num_seqs
    return would_queue or _load(link) >= _TOLERATED_RATIO * _load(idlest) + _TOLERATED_REQUESTS


def _block_hashes(request: Request) -> list[int]:
    """One for each whole block of the prompt, covering the salt and every token up to the block's end."""
    tokens = array("i", request.prompt)
    hashes = [hash(request.sampling.cache_salt)]
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], tokens[end - _BLOCK_TOKENS : end].tobytes())))
    return hashes[1:]
