"""Reporting of a command's outcome, which is its result or its error message.

The outcome is printed, unless the Python API started the command. The API receives it as JSON in a
file, because the command's output also contains whatever a custom model's module prints.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# The environment variable that holds the path of the outcome file.
OUTCOME_VARIABLE = "SHARDVEC_OUTCOME_FILE"


def has_outcome_file() -> bool:
    return bool(os.environ.get(OUTCOME_VARIABLE))


def report_result(result: Any) -> None:
    if has_outcome_file():
        _write_outcome({"result": result})
    else:
        print(json.dumps(result))


def report_error(message: str) -> None:
    if has_outcome_file():
        _write_outcome({"error": message})
    else:
        print(f"error: {message}", file=sys.stderr)


def _write_outcome(outcome: dict[str, Any]) -> None:
    """Write the outcome file, unless another process of the job has written it.

    The first outcome wins, because a rank's error precedes the launcher's and is more specific.
    """
    path = Path(os.environ[OUTCOME_VARIABLE])
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
        json.dump(outcome, file)
