"""DuckDB connections that use bounded memory and never access the network."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...sharding.memory import get_available_host_bytes

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BASE_MEMORY_MB = 1024
_MEMORY_PER_THREAD_MB = 128
_MIN_MEMORY_MB = 128
_BYTES_PER_MB = 1 << 20


def connect_duckdb(
    spill_directory: Path | None, thread_count: int, ranks_on_host: int = 1
) -> "DuckDBPyConnection":
    """Open an in-memory database that uses at most half of this rank's available memory.

    Args:
        spill_directory: Receives the data that exceeds the memory limit. None disables spilling.
        thread_count: The number of threads that a query may use.
        ranks_on_host: The number of ranks that divide this host's memory among them.
    """
    import duckdb

    preferred_mb = _BASE_MEMORY_MB + _MEMORY_PER_THREAD_MB * thread_count
    available_mb = get_available_host_bytes(ranks_on_host) // _BYTES_PER_MB
    limit_mb = max(min(preferred_mb, available_mb // 2), _MIN_MEMORY_MB)
    connection = duckdb.connect(
        config={
            "threads": thread_count,
            "memory_limit": f"{limit_mb}MB",
            "temp_directory": str(spill_directory / "duckdb") if spill_directory else "",
            "autoinstall_known_extensions": False,
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection
