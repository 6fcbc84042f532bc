"""The tutorial runs as written, and prints the output that it shows."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT

TUTORIAL_PATH = ROOT / "docs/tutorial.md"
CODE_BLOCK = re.compile(r"```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)
SCRIPT_NAME = re.compile(r"`(\w+\.py)`")
OMISSION = "..."

# Results of training, which depend on the CPU's rounding. All other text must match exactly.
METRIC = re.compile(r"(?<=: )\d\.\d+")
METRIC_TOLERANCE = 0.08
BEST_STEP = re.compile(r"(?<=step )\d+")


def run_commands(commands, directory):
    """Run the lines of an `sh` block, and return their stdout and stderr lines."""
    programs = {"python": [sys.executable], "shardvec": [sys.executable, "-m", "shardvec"]}
    output_lines = []
    for line in commands.splitlines():
        program, *arguments = shlex.split(line)
        result = subprocess.run(
            [*programs.get(program, [program]), *arguments],
            cwd=directory,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stdout
        output_lines += result.stdout.splitlines()
    return output_lines


def mask_results(line):
    return BEST_STEP.sub("STEP", METRIC.sub("METRIC", line))


def parse_metrics(line):
    return [float(number) for number in METRIC.findall(line)]


def assert_output_contains(actual_lines, expected_lines):
    """Assert that `actual_lines` has each of `expected_lines`, in the same order."""
    remaining_lines = iter(actual_lines)
    for expected in expected_lines:
        matches = (line for line in remaining_lines if mask_results(line) == mask_results(expected))
        actual = next(matches, None)
        assert actual is not None, f"{expected!r} is not in the output {actual_lines}"
        assert parse_metrics(actual) == pytest.approx(parse_metrics(expected), abs=METRIC_TOLERANCE)


def test_tutorial_prints_the_documented_output(tmp_path):
    page = TUTORIAL_PATH.read_text()
    checked_block_count = 0
    output_lines = []
    for block in CODE_BLOCK.finditer(page):
        if block["language"] == "python":
            script_name = SCRIPT_NAME.findall(page, 0, block.start())[-1]
            (tmp_path / script_name).write_text(block["code"])
        elif block["language"] == "sh":
            output_lines = run_commands(block["code"], tmp_path)
        else:
            expected_lines = [line for line in block["code"].splitlines() if line != OMISSION]
            assert_output_contains(output_lines, expected_lines)
            checked_block_count += 1

    assert checked_block_count == page.count("```sh\n") > 0
