"""Rendering and submission of Slurm batch scripts.

A script consists of generated directives and variables, followed by the body of train.sbatch.
"""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ..sharding.errors import UserError
from ..sharding.io.files import write_text_atomically
from ..trainer.runs.run_directory import RunDirectory
from . import pyxis

# The first line of the part of train.sbatch that all scripts share.
_TEMPLATE_BODY_MARKER = "# ---- The rest needs no editing."
# Distinguishes a generated script, which may be overwritten, from one that the user wrote.
_GENERATED_SCRIPT_PREFIX = b"#!/usr/bin/env bash\n#SBATCH --job-name=shardvec-"

_CPUS_PER_GPU = 4
_CPUS_PER_PREPARATION_RANK = 4

_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class SlurmJob:
    """A training job, optionally preceded by a CPU job that prepares its data."""

    run_dir: Path
    arguments: Sequence[str]  # the config and its overrides
    local_paths: Sequence[Path]  # those in the config, which a container must mount
    node_count: int
    gpus_per_node: int
    ranks_per_node: int | None  # None: one per GPU, or one if there are no GPUs
    cpus_per_node: int | None  # None: derived from the number of GPUs or ranks
    time_limit: str | None  # in one of Slurm's time formats
    partition: str | None
    account: str | None
    save_seconds: int  # how long before the time limit the job starts to save
    container_command: str | None  # a command line to which `python ...` is appended
    sbatch_options: Sequence[str]
    srun_options: Sequence[str]
    has_preparation_job: bool
    preparation_sbatch_options: Sequence[str]

    def render_scripts(self) -> dict[str, str]:
        """Return the scripts by file name, in the order in which they must run."""
        scripts = {}
        if self.has_preparation_job:
            scripts["prepare.sbatch"] = self._render_preparation_script()
        scripts["train.sbatch"] = self._render_training_script()
        return scripts

    def submit_scripts(self) -> str:
        """Write the scripts to `run_dir`, submit them, and return the id of the training job."""
        if not shutil.which("sbatch"):
            raise UserError("sbatch was not found. Submit from a login node, or use --dry-run.")
        scripts = {self.run_dir / name: script for name, script in self.render_scripts().items()}
        for path in scripts:
            if path.exists() and not path.read_bytes().startswith(_GENERATED_SCRIPT_PREFIX):
                raise UserError(f"Submitting would overwrite {path}. Choose another run_dir.")

        RunDirectory(self.run_dir).logs.mkdir(parents=True, exist_ok=True)
        job_id = ""
        for path, script in scripts.items():
            write_text_atomically(path, script)
            job_id = _submit_script(path, prerequisite_job_id=job_id)
        return job_id

    def _render_training_script(self) -> str:
        if self.gpus_per_node and self.ranks_per_node not in (None, self.gpus_per_node):
            raise UserError(
                f"With --gpus={self.gpus_per_node} there is one rank per GPU. "
                f"Leave out --nproc={self.ranks_per_node}."
            )
        if self.time_limit and 0 < _parse_time_limit(self.time_limit) <= self.save_seconds:
            raise UserError(
                f"--time {self.time_limit} leaves no time to train before the "
                f"{self.save_seconds} s reserved for saving. Raise it, or lower --save-seconds."
            )

        if self.gpus_per_node:
            rank_count = self.gpus_per_node
            default_cpu_count = rank_count * _CPUS_PER_GPU
        else:
            rank_count = self.ranks_per_node or 1
            default_cpu_count = rank_count
        allocation = {
            "nodes": self.node_count,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus_per_node or default_cpu_count,
        }
        return self._render_script("train", rank_count, allocation, self.sbatch_options)

    def _render_preparation_script(self) -> str:
        cpu_count = self.cpus_per_node or _CPUS_PER_PREPARATION_RANK
        rank_count = max(cpu_count // _CPUS_PER_PREPARATION_RANK, 1)
        allocation = {"nodes": 1, "cpus-per-task": cpu_count}
        return self._render_script(
            "prepare", rank_count, allocation, self.preparation_sbatch_options
        )

    def _render_script(
        self, task: str, rank_count: int, allocation: Mapping[str, int], user_options: Sequence[str]
    ) -> str:
        """Return the text of one batch script.

        Args:
            task: The `shardvec` command to run: "train" or "prepare".
            rank_count: The number of ranks on each node.
            allocation: The sbatch options that request resources, by name without the dashes.
            user_options: Further sbatch options. They come last, and so take precedence.
        """
        options = [*self._build_sbatch_options(task, allocation), *user_options]
        header_lines = [
            "#!/usr/bin/env bash",
            *(f"#SBATCH {_quote_sbatch_option(option)}" for option in options),
            "",
            *self._render_variables(task, rank_count),
        ]
        return "\n".join(header_lines) + "\n\n" + _read_template_body()

    def _build_sbatch_options(self, task: str, allocation: Mapping[str, int]) -> list[str]:
        log_directory = str(RunDirectory(self.run_dir).logs)
        if "\\" in log_directory:
            raise UserError(
                f"Slurm cannot write its log under a run_dir with a backslash; got {self.run_dir}."
            )
        escaped_log_directory = log_directory.replace("%", "%%")  # Slurm expands % patterns

        option_values = {
            "job-name": f"shardvec-{task}",
            "output": f"{escaped_log_directory}/slurm-%j.log",
            "open-mode": "append",
            "ntasks-per-node": 1,
            "time": self.time_limit,
            "partition": self.partition,
            "account": self.account,
            "signal": f"B:USR1@{self.save_seconds}",
            **allocation,
        }
        options = [f"--{name}={value}" for name, value in option_values.items() if value]
        return [*options, "--requeue"]

    def _render_variables(self, task: str, rank_count: int) -> list[str]:
        """Return the shell assignments of the variables that the template's body reads."""
        srun_options = self.srun_options
        if self.container_command:
            python_command = [*shlex.split(self.container_command), "python"]
        else:
            python_command = [sys.executable]
        if pyxis.has_container_image(srun_options):
            python_command = ["python"]
            srun_options = pyxis.complete_container_options(srun_options, self.local_paths)

        return [
            f"work_dir={shlex.quote(str(Path.cwd()))}",
            f"run_dir={shlex.quote(str(self.run_dir))}",
            f"arguments=({shlex.join(self.arguments)})",
            f"python=({shlex.join(python_command)})",
            f"srun_options=({shlex.join(srun_options)})",
            f"task={task}",
            f"ranks_per_node={rank_count}",
            f"save_seconds={self.save_seconds}",
        ]


def _submit_script(path: Path, prerequisite_job_id: str) -> str:
    """Submit the script at `path`, and return its job id.

    Args:
        path: The batch script.
        prerequisite_job_id: A job that must succeed first, or "" for none. It is canceled if
            Slurm rejects the script.
    """
    command = ["sbatch", "--parsable"]
    if prerequisite_job_id:
        command += [f"--dependency=afterok:{prerequisite_job_id}", "--kill-on-invalid-dep=yes"]

    result = subprocess.run([*command, str(path)], capture_output=True, text=True)
    if result.returncode != 0:
        if prerequisite_job_id:
            subprocess.run(["scancel", prerequisite_job_id])
        raise UserError(f"Slurm refused {path}:\n{result.stderr.strip()}")
    return result.stdout.strip().partition(";")[0]  # sbatch prints JOB_ID or JOB_ID;CLUSTER


def _read_template_body() -> str:
    template = resources.files("shardvec.launch").joinpath("train.sbatch").read_text("utf-8")
    return template[template.index(_TEMPLATE_BODY_MARKER) :]


def _quote_sbatch_option(option: str) -> str:
    """Quote the value of `option` for an #SBATCH directive, whose rules are not the shell's."""
    if not option.startswith("-") or not option.isprintable():
        raise UserError(f"{option!r} cannot be an sbatch option. Write one as --name=value.")
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w%+,./:=@-]*", value):
        return option
    escaped_value = re.sub(r'(["\\])', r"\\\1", value)
    return f'{name}="{escaped_value}"'


def _parse_time_limit(time_limit: str) -> int:
    """Return `time_limit` in seconds, or 0 for a word such as UNLIMITED.

    Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
    """
    match = re.fullmatch(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})", time_limit)
    if not match:
        return 0

    fields = [int(field) for field in match["clock"].split(":")]
    if match["days"] or len(fields) == 3:
        units = [_SECONDS_PER_HOUR, _SECONDS_PER_MINUTE, 1]
    else:
        units = [_SECONDS_PER_MINUTE, 1]
    clock_seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
    return int(match["days"] or 0) * _SECONDS_PER_DAY + clock_seconds
