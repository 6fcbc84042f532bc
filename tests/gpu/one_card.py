"""Run on every rank, before a module's name: lets NCCL's ranks share one GPU.

Each rank presents itself as a separate host, and the ranks communicate over loopback.
"""

import os
import runpy
import sys

os.environ.update(
    NCCL_HOSTID=f"host-{os.environ['RANK']}",
    NCCL_IB_DISABLE="1",
    NCCL_SOCKET_IFNAME="lo",
    GLOO_SOCKET_IFNAME="lo",
    LOCAL_RANK="0",
    LOCAL_WORLD_SIZE="1",
)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
