"""The srun options that a job needs to run in a container under Pyxis, a plugin of Slurm."""

from collections.abc import Sequence
from pathlib import Path

_IMAGE_OPTION = "--container-image"


def has_container_image(srun_options: Sequence[str]) -> bool:
    return any(option.startswith(_IMAGE_OPTION) for option in srun_options)


def complete_container_options(srun_options: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Return `srun_options` with an absolute image path, mounts and a working directory.

    Pyxis by itself neither mounts the host's directories nor keeps the working directory.

    Args:
        srun_options: Options as `--name=value`, with `--container-image`. Mounts or a working
            directory among them take precedence.
        paths: The absolute paths that the job reads or writes. They need not exist yet.
    """
    option_values = {}
    for option in srun_options:
        name, _, value = option.partition("=")
        option_values[name] = value

    image = option_values[_IMAGE_OPTION]
    if Path(image).is_file():
        # Pyxis would look a bare file name up in a registry.
        image = str(Path(image).absolute())
    completed_options = [
        f"{_IMAGE_OPTION}={image}" if option.startswith(f"{_IMAGE_OPTION}=") else option
        for option in srun_options
    ]

    if "--container-mounts" not in option_values:
        directories = _find_mount_directories([Path.cwd(), *paths])
        mounts = ",".join(f"{directory}:{directory}" for directory in directories)
        completed_options.append(f"--container-mounts={mounts}")
    if "--container-workdir" not in option_values:
        completed_options.append(f"--container-workdir={Path.cwd()}")
    return completed_options


def _find_mount_directories(paths: Sequence[Path]) -> list[Path]:
    """Return the outermost of the existing directories nearest to `paths`, except the root."""
    directories = {_find_nearest_directory(path) for path in paths}
    mountable = {directory for directory in directories if directory != directory.parent}
    return sorted(directory for directory in mountable if mountable.isdisjoint(directory.parents))


def _find_nearest_directory(path: Path) -> Path:
    """Return `path` if it is a directory, or else its nearest ancestor that exists."""
    return next(candidate for candidate in [path, *path.parents] if candidate.is_dir())
