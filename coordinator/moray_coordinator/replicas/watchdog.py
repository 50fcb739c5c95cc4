"""Tells a frozen or stuck replica from a busy one, by its heartbeats."""

from moray_protos.replica_pb2 import Heartbeat


class Watchdog:
    """Counts time only when told to, so that a pause of the coordinator itself condemns no replica."""

    def __init__(self, rank_timeout_seconds: float, step_timeout_seconds: float) -> None:
        self.heartbeat = Heartbeat()
        self._rank_timeout = rank_timeout_seconds
        self._step_timeout = step_timeout_seconds
        self._since_heartbeat = 0.0
        self._since_progress = 0.0

    def hear(self, heartbeat: Heartbeat) -> None:
        finished = min(heartbeat.finished_steps, default=0)
        if finished >= heartbeat.planned_steps or finished > min(self.heartbeat.finished_steps, default=0):
            self._since_progress = 0.0
        self._since_heartbeat = 0.0
        self.heartbeat = heartbeat

    def check_after(self, seconds: float) -> str | None:
        """What is wrong with the replica, if anything."""
        self._since_heartbeat += seconds
        self._since_progress += seconds
        if self._since_heartbeat > self._rank_timeout:
            return f"rank 0 has been silent for {self._rank_timeout:g} s"
        for rank, silence in enumerate(self.heartbeat.silent_seconds):
            if silence > self._rank_timeout:
                return f"rank {rank} has been silent for {self._rank_timeout:g} s"
        if self._since_progress > self._step_timeout:
            return f"a step has not finished in {self._step_timeout:g} s"
        return None
