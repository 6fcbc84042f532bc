"""Prints the lowest release of each dependency that pyproject.toml allows, for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if not re.match("torch|fbgemm", requirement):
        print(requirement.replace(">=", "=="))
