"""`Scorer` sends no telemetry: it opens no connection and writes nothing to the home directory."""

import os
import sys

from tests.support import FIXTURES, run_command

# Prints the number of scores, and then the names and the values of the kernel's IP counters.
SCORING_PROGRAM = """
import json
import sys
import time
from pathlib import Path

import shardvec

fixtures = Path(sys.argv[1])
rows = json.loads((fixtures / "expected.json").read_text())["rows"]
print(len(shardvec.Scorer(fixtures / "serving").score(rows)))

time.sleep(2)  # a background thread would attempt its connection in this time
for line in Path("/proc/net/snmp").read_text().splitlines():
    if line.startswith("Ip:"):
        print(line)
"""


def test_scoring_sends_no_packet_and_writes_nothing_to_the_home_directory(tmp_path):
    # These variables could disable ONNX Runtime's telemetry, or move its files out of HOME.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))
    }
    environment["HOME"] = str(tmp_path)
    # In a new network namespace, the IP counters start at zero and count only this process.
    unshare_command = ["unshare", "--net", "--map-root-user"]

    result = run_command(
        [*unshare_command, sys.executable, "-c", SCORING_PROGRAM, FIXTURES], env=environment
    )

    score_count, counter_names, counter_values = result.stdout.splitlines()
    counters = dict(zip(counter_names.split(), counter_values.split(), strict=True))
    assert int(score_count) > 0
    assert counters["OutNoRoutes"] == "0"
    assert counters["OutRequests"] == "0"
    assert list(tmp_path.iterdir()) == []
