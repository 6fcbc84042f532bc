"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigArgument = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file, or a shipped config such as sgns.")
]
OverridesArgument = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", default_factory=list, show_default=False)
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]

OverridesOption = Annotated[
    list[str],
    Option(
        "--set",
        metavar="KEY=VALUE",
        default_factory=list,
        show_default=False,
        help="Override the run's config.",
    ),
]
TableOption = Annotated[str | None, Option(help="Needed when the model has several tables.")]
RankCountOption = Annotated[int, Option("--nproc", min=1, help="Ranks to start on this host.")]
CountOption = Annotated[int, Option("--count", "-k", min=1)]
