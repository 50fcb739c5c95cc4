from collections import Counter
from types import SimpleNamespace

from moray_coordinator.replicas.affinity import PrefixAffinity
from moray_protos.replica_pb2 import ReplicaInfo


class Link:
    def __init__(self, load=0, **info):
        self.info = ReplicaInfo(**{"max_num_seqs": 64, "prefix_cache_tokens": 4096} | info)
        self.generations = [None] * load


def request(*parts, cache_salt="", skip=False):
    prompt = [part for part in parts for _ in range(128)]
    return SimpleNamespace(
        prompt=prompt, sampling=SimpleNamespace(cache_salt=cache_salt, skip_prefix_cache=skip)
    )


def pair_with_prefix_on_the_busier(load, **info):
    affinity, holder, other = PrefixAffinity(), Link(**info), Link(**info)
    assert affinity.choose([holder, other], request(1, 2)) is holder
    holder.generations = [None] * load
    return affinity, [holder, other]


def test_a_request_goes_where_most_of_its_prefix_is():
    affinity, links = pair_with_prefix_on_the_busier(load=9)
    assert affinity.choose(links, request(1, 3, 4)) is links[1]  # The first is overloaded.
    links[0].generations = [None] * 2
    assert affinity.choose(links, request(1, 2, 5)) is links[0]
    links[1].generations = [None] * 4
    assert affinity.choose(links, request(1, 3, 4, 6)) is links[1]


def test_what_could_not_hit_goes_to_the_least_busy():
    for stranger in (request(2, 1), request(1, 2, cache_salt="other"), request(1, 2, skip=True)):
        affinity, links = pair_with_prefix_on_the_busier(load=2)
        assert affinity.choose(links, stranger) is links[1]
    affinity, links = pair_with_prefix_on_the_busier(load=2, prefix_cache_tokens=0)
    assert affinity.choose(links, request(1, 2)) is links[1]


def test_a_request_does_not_queue_for_its_prefix_while_another_replica_has_room():
    affinity, links = pair_with_prefix_on_the_busier(load=2, max_num_seqs=2)
    assert affinity.choose(links, request(1, 2)) is links[1]


def test_one_system_prompt_does_not_draw_all_requests_to_one_replica():
    affinity, links, counts = PrefixAffinity(), [Link() for _ in range(4)], Counter()
    for number in range(100):
        link = affinity.choose(links, request(1, 2 + number))
        link.generations.append(None)
        counts[link] += 1
    assert sorted(counts.values()) == [25] * 4


def test_a_prefix_is_forgotten_on_a_reset_or_once_the_replica_must_have_lost_it():
    affinity, links = pair_with_prefix_on_the_busier(load=2)
    affinity.forget()
    assert affinity.choose(links, request(1, 2)) is links[1]

    affinity, links = pair_with_prefix_on_the_busier(load=0)
    assert affinity.choose(links, request(*range(10, 42))) is links[0]
    links[0].generations.append(None)
    assert affinity.choose(links, request(1, 2)) is links[1]
