"""The file in which Cray PALS describes a job. None of its own variables gives the job's size."""

import contextlib
import struct
from collections.abc import Mapping
from pathlib import Path

import attrs

# These C structures are in the host's own layout. Versions 1 and 5 of the file both begin with the
# version and the length, and then give an entry's size, an offset and a count for each table.
_HEADER = struct.Struct("@iN" + "NNi" * 4)
_RANK = struct.Struct("@iii")  # It holds the local rank, the command's index and the node's index.
_NODE = struct.Struct("@i64s")  # It holds the node's number and its host name.


@attrs.frozen(kw_only=True)
class Application:
    """What one ``mpiexec`` has started."""

    size: int
    nodes: int
    first_host: str  # Rank 0 runs there.


def read(environ: Mapping[str, str]) -> Application | None:
    """Return what the file at ``PALS_APINFO`` says, or None if there is none that can be read."""
    if path := environ.get("PALS_APINFO"):
        with contextlib.suppress(OSError):
            return parse(Path(path).read_bytes())
    return None


def parse(data: bytes) -> Application | None:
    """Parse the content of the PALS file, or return None if its tables are not as expected."""
    if len(data) < _HEADER.size:
        return None
    *_, rank_size, ranks_at, ranks, node_size, nodes_at, nodes = _HEADER.unpack_from(data)
    if (rank_size, node_size) != (_RANK.size, _NODE.size) or ranks < 1:
        return None
    if max(ranks_at + ranks * rank_size, nodes_at + nodes * node_size) > len(data):
        return None
    *_, node = _RANK.unpack_from(data, ranks_at)
    if not 0 <= node < nodes:
        return None
    _, name = _NODE.unpack_from(data, nodes_at + node * node_size)
    host = name.partition(b"\0")[0].decode(errors="replace")
    return Application(size=ranks, nodes=nodes, first_host=host)
