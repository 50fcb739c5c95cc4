import time


def wait_until(condition, seconds=60):
    """Returns the first true value of `condition()`. The deadline allows for a loaded machine."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value
