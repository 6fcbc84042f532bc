"""The command that trains under Slurm."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...sharding.errors import UserError
from ...sharding.io.s3_path import S3Path
from .options import ConfigArgument, OverridesArgument

_ForwardedOptions = Annotated[
    list[str], Option(metavar="OPTION", default_factory=list, show_default=False)
]


def submit_job(
    config: ConfigArgument,
    overrides: OverridesArgument,
    sbatch: _ForwardedOptions,
    srun: _ForwardedOptions,
    prepare_sbatch: _ForwardedOptions,
    nodes: Annotated[int, Option(min=1)] = 1,
    gpus: Annotated[int, Option(min=0, help="Per node, each with a rank.")] = 0,
    rank_count: Annotated[int | None, Option("--nproc", min=1, help="CPU ranks per node.")] = None,
    cpus: Annotated[int | None, Option(min=1, help="Per node.")] = None,
    time: Annotated[str | None, Option(help="The time limit, as Slurm writes it.")] = None,
    partition: str | None = None,
    account: str | None = None,
    save_seconds: Annotated[int, Option(min=1, help="When to save before the limit.")] = 300,
    container: Annotated[str | None, Option(help="A command that wraps Python.")] = None,
    prepare_first: Annotated[bool, Option("--prepare-first", help="In a CPU job.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the script.")] = False,
) -> None:
    """Train under Slurm, saving and requeueing before the time limit.

    --sbatch, --srun and --prepare-sbatch each pass one option on, such as --sbatch=--mem=64G.
    """
    from ...trainer.models.registry import load_model
    from ..slurm import SlurmJob

    settings = load_model(config, overrides).config
    arguments = [config, *overrides]
    if gpus:
        if settings.train.device == "cpu":
            raise UserError(
                f"--gpus={gpus} would go unused with train.device=cpu. Omit one of them."
            )
        # With "auto", a job whose GPUs are unusable would train on the CPUs.
        arguments.append("train.device=cuda")

    job = SlurmJob(
        run_dir=settings.run_dir,
        arguments=arguments,
        local_paths=[Path(config).absolute(), *_iterate_local_paths(settings.model_dump())],
        node_count=nodes,
        gpus_per_node=gpus,
        ranks_per_node=rank_count,
        cpus_per_node=cpus,
        time_limit=time,
        partition=partition,
        account=account,
        save_seconds=save_seconds,
        container_command=container,
        sbatch_options=sbatch,
        srun_options=srun,
        has_preparation_job=prepare_first or bool(prepare_sbatch),
        preparation_sbatch_options=prepare_sbatch,
    )
    if dry_run:
        print("\n".join(job.render_scripts().values()))
    else:
        print(job.submit_scripts())


def _iterate_local_paths(settings: dict[str, Any]) -> Iterator[Path]:
    """Yield the paths in the nested `settings`, except those in object storage."""
    from ...trainer.config.trees import flatten_tree

    for value in flatten_tree(settings).values():
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, Path) and not isinstance(item, S3Path):
                yield item
