import socket
from concurrent.futures import ThreadPoolExecutor

from moray_worker.service.channel import Followers, Leader
from tests.waiting import wait_until


def test_rank_0_drops_strangers_and_waits_on_for_its_own_rank():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    with ThreadPoolExecutor() as threads:
        accepting = threads.submit(Followers, listener, 2, "right")
        socket.create_connection(address).close()
        stranger = Leader(address, 1, "wrong")
        stranger.finished_steps = 9
        own = Leader(address, 1, "right")
        own.finished_steps = 7
        followers = accepting.result(60)
    followers.watch(on_loss=lambda cause: None)
    assert wait_until(lambda: followers.finished_steps[1]) == 7
    for end in (stranger, own, followers):
        end.close()
