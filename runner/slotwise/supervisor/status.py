"""What a loaded model tells of itself, to a Python caller and to a job."""

from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.messages import Ready, Stats


class SupervisorStatus:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    @property
    def info(self) -> Ready:
        """Of the latest runner, whose pool may be smaller after it ran out of memory."""
        assert self.supervisor.info
        return self.supervisor.info

    @property
    def replicas(self) -> int:
        return len(self.supervisor.runners)

    @property
    def stats(self) -> Stats:
        return self.supervisor.stats
