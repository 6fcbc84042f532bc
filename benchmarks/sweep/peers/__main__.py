"""Run one job of a peer, and print its result as JSON.

Usage: python -m benchmarks.sweep.peers MODULE JOB DIRECTORY, where DIRECTORY has `job.json`.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def main() -> None:
    module_name, job, directory = sys.argv[1:]
    run_job = importlib.import_module(f"{__package__}.{module_name}").JOBS[job]
    os.chdir(directory)
    spec_json = Path("job.json").read_bytes()
    spec = json.loads(spec_json, object_hook=lambda fields: SimpleNamespace(**fields))
    print(json.dumps(run_job(spec)))


if __name__ == "__main__":
    main()
