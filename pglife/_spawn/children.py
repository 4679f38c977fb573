"""Starting and ending local ranks, each of which has a channel to the parent for messages.

``pglife.spawn`` and the pytest plugin both build on this. It imports no torch.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from pglife._os.processes import die_with_parent, usable_cores
from pglife._rendezvous import postings
from pglife._rendezvous.placement import Placement
from pglife._spawn import guardian, strays
from pglife._store.connection import Address

Message = dict[str, Any]

# Variables that begin so would make a child take itself for a rank of the job that started it.
_LAUNCHER_PREFIXES = (
    "TORCHELASTIC_",
    "OMPI_COMM_WORLD_",
    "PMI_",
    "SLURM_STEP_",
    "GROUP_RANK",
    "ROLE_",
    "FLUX_TASK_",
    "PALS_RANKID",
    "PMIX_RANK",
)


class Channel:
    """One end of a connection to or from a rank. A message is JSON, with attached bytes."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Message, attachment: bytes = b"") -> None:
        self.connection.send_bytes(json.dumps(message, default=repr).encode() + b"\n" + attachment)

    def receive(self) -> tuple[Message, bytes]:
        """Wait for a message. This raises ``EOFError`` or ``OSError`` if the other end has gone."""
        message, _, attachment = self.connection.recv_bytes().partition(b"\n")
        return json.loads(message), attachment


def placement_of(job: str, rank: int, size: int) -> Placement:
    """Return the placement of a rank that pglife has started on this host."""
    return Placement(source="pglife", rank=rank, size=size, local_rank=rank, one_host=True, job=job)


class Children:
    """The ``size`` processes of a local job, each of which calls ``module.main()``.

    ``outputs`` has each rank's files for stdout and stderr. ``close`` leaves no process behind.
    """

    def __init__(
        self,
        module: str,
        size: int,
        *,
        environment: Mapping[str, str] | None = None,
        outputs: Sequence[Any] | None = None,
        directory: str | None = None,
    ) -> None:
        self._init_empty(size)
        base = dict(os.environ if environment is None else environment)
        base = {
            name: value for name, value in base.items() if not name.startswith(_LAUNCHER_PREFIXES)
        }
        base.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
        self._environment = base
        marked = base | strays.mark(self.job)
        try:
            for rank in range(size):
                ours, theirs = Pipe()
                self._add_channel(rank, ours)
                numbers = {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": size,
                    "LOCAL_WORLD_SIZE": size,
                }
                identity = [self.job, rank, size, theirs.fileno(), os.getpid()]
                with theirs:
                    child = subprocess.Popen(
                        _command(module, identity),
                        env={**marked, **{name: str(value) for name, value in numbers.items()}},
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL,
                        stdout=outputs[rank][0] if outputs else None,
                        stderr=outputs[rank][1] if outputs else None,
                        cwd=directory,
                    )
                self.processes.append(child)
        except BaseException:
            self.close()
            raise

    def _init_empty(self, size: int) -> None:
        """Set up a job that has no processes yet. A subclass may start them in another way."""
        self.job = f"local-{os.urandom(8).hex()}"
        self._marked_job = self.job  # the job whose name is in the children's environment
        self.processes: list[Any] = []  # for each rank, a `Popen` or something that acts like one
        self.channels: list[Channel] = []
        self._living: dict[Any, int] = {}  # ranks, by connection
        self._spared: set[int] = set()  # marked processes that `close` must not end
        self._guardian: subprocess.Popen[bytes] | None = None
        self._posting = postings.posting_for(placement_of(self.job, 0, size))

    def _add_channel(self, rank: int, connection: Connection) -> None:
        self.channels.append(Channel(connection))
        self._living[connection] = rank

    def guard(self) -> None:
        """See that the ranks leave no process behind even if this one is killed."""
        pids = [each.pid for each in self.processes]
        self._guardian = subprocess.Popen(
            _command(guardian.__name__, [self.job, os.getpid(), pids]),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # A signal for this process's group must miss it.
        )

    def send(self, message: Message, attachment: bytes = b"") -> None:
        """Send a message to every rank."""
        for channel in self.channels:
            with contextlib.suppress(OSError):  # If the rank has died, `listen` reports that.
                channel.send(message, attachment)

    def listen(self, seconds: float) -> Iterator[tuple[int, Message | None, bytes]]:
        """Wait for up to ``seconds``, and yield the rank, message and attachment of what arrives.

        The message is None for a rank that has ended. This returns early, so call it in a loop.
        """
        for connection in wait(list(self._living), max(0, min(seconds, 0.1))):
            rank = self._living[connection]
            try:
                yield rank, *self.channels[rank].receive()
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.processes[rank].wait(0.05)
        # A rank's forked workers can hold its channel open, so ask the process itself.
        for connection, rank in list(self._living.items()):
            if self.processes[rank].poll() is not None:
                del self._living[connection]
                with contextlib.suppress(EOFError, OSError):
                    while connection.poll():
                        yield rank, *self.channels[rank].receive()
                yield rank, None, b""

    def address(self) -> Address | None:
        """Return the address of the job's store, once rank 0 has posted it."""
        return postings.posted_address(self._posting) if self._posting else None

    def close(self, patience: float = 0) -> None:
        """Give the ranks ``patience`` seconds to exit, then end them and all that they started."""
        deadline = time.monotonic() + patience
        started = strays.find(self._marked_job)
        try:
            for child in self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self.processes:
                child.kill()
            for child in self.processes:
                child.wait()
            strays.end(self._marked_job, started, self._spared)
            if self._guardian:
                self._guardian.kill()
                self._guardian.wait()
            for channel in self.channels:
                channel.connection.close()
            if self._posting:
                self._posting.clear()


def _command(module: str, argument: object) -> list[str]:
    """Return the command that calls ``module.main()``, with the argument as JSON in ``argv``."""
    # The child imports this copy of pglife, wherever its own path would lead.
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    code = (
        f"import sys; sys.path[0] = {home!r}; import pglife; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-c", code, json.dumps(argument)]


def join_parent() -> tuple[Placement, Channel]:
    """Return a child's placement and its channel. This must be its first call.

    From here on, the child dies when its parent does.
    """
    job, rank, size, descriptor, parent = json.loads(sys.argv.pop())
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    if sys.platform != "linux":
        threading.Thread(target=_die_after_parent, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    return placement_of(job, rank, size), Channel(Connection(descriptor))


def _die_after_parent(parent: int) -> None:
    """Kill this process once its parent has gone. This runs on a thread, except on Linux."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
