"""Paths in S3 or an S3-compatible store, configured by the standard AWS environment variables."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any, Self

from ..errors import UserError

_READ_BUFFER_BYTES = 4 << 20
_CONNECT_TIMEOUT_SECONDS = 10
_REQUEST_TIMEOUT_SECONDS = 60

_SCHEME_PATTERN = re.compile(r"[a-z][a-z0-9+]+:", re.IGNORECASE)
_BUCKET_PATTERN = re.compile(r"[\w.-]+")
_QUERY_STRING_PATTERN = re.compile(r"\?[\w-]+=")
_WILDCARD_PATTERN = re.compile(r"[*?[]")


def resolve_path(path: Path) -> Path:
    """Return an `S3Path` for an S3 URL, and an absolute path with `~` expanded for a local path.

    Raises:
        UserError: The URL has another scheme, credentials or a query string. The message omits
            the URL, which may contain a secret.
    """
    # pathlib splits "s3://bucket/key" into ("s3:", "bucket", "key").
    is_url = len(path.parts) >= 2 and _SCHEME_PATTERN.fullmatch(path.parts[0])
    if not is_url:
        return path.expanduser().absolute()

    scheme, bucket = path.parts[:2]
    if scheme != "s3:":
        raise UserError(f"{scheme}// URLs are not supported. Use s3://, or mount the storage.")
    has_query_string = _QUERY_STRING_PATTERN.search("/".join(path.parts))
    if has_query_string or not _BUCKET_PATTERN.fullmatch(bucket):
        raise UserError(
            "Write an S3 URL as s3://bucket/key. Credentials go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL."
        )
    return path if isinstance(path, S3Path) else S3Path(path)


def resolve_url(path: Path) -> Path:
    """Like `resolve_path`, but leave a local path as the user typed it, for messages."""
    resolved_path = resolve_path(path)
    return resolved_path if isinstance(resolved_path, S3Path) else path


def get_parent_directories(path: Path) -> Sequence[Path]:
    """Return the ancestors of `path`, nearest first.

    Those of an `S3Path` end at its bucket, because other buckets may belong to other users.
    """
    return path.parents[:-2] if isinstance(path, S3Path) else path.parents


class S3Path(PosixPath):
    """The subset of `Path` that lists and reads files, for S3. Directories are key prefixes."""

    # The `pyarrow.fs.FileInfo` from the listing that produced this path, which saves a request.
    _cached_file_info: Any = None

    def __str__(self) -> str:
        return f"s3://{self._bucket_and_key}"

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, **_: Any) -> bool:
        return self._get_file_info().type.name != "NotFound"

    def is_file(self, **_: Any) -> bool:
        return self._get_file_info().type.name == "File"

    def is_dir(self, **_: Any) -> bool:
        return self._get_file_info().type.name == "Directory"

    def stat(self, **_: Any) -> Any:
        """Return the size and modification time. The object's name serves as its inode number."""
        file_info = self._get_file_info()
        return SimpleNamespace(
            st_size=file_info.size,
            st_mtime_ns=file_info.mtime_ns,
            st_dev=0,
            st_ino=self._bucket_and_key,
        )

    def iterdir(self) -> Any:
        from pyarrow.fs import FileSelector

        if not self._bucket_and_key:
            return
        with self._open_filesystem() as filesystem:
            selector = FileSelector(self._bucket_and_key, allow_not_found=True)
            file_infos = filesystem.get_file_info(selector)
        for file_info in file_infos:
            entry = self / file_info.base_name
            entry._cached_file_info = file_info
            yield entry

    def glob(self, pattern: Any, **_: Any) -> Any:
        segment, _separator, remaining_pattern = str(pattern).partition("/")
        if segment == "**":
            yield from self.glob(remaining_pattern or "*")
            for entry in self.iterdir():
                if entry.is_dir():
                    yield from entry.glob(pattern)
            return

        # A segment without wildcards needs no listing.
        candidates = self.iterdir() if _WILDCARD_PATTERN.search(segment) else [self / segment]
        for entry in candidates:
            if not entry.exists() or not fnmatchcase(entry.name, segment):
                continue
            if not remaining_pattern:
                yield entry
            elif entry.is_dir():
                yield from entry.glob(remaining_pattern)

    def open(self, *_: Any, **__: Any) -> Any:
        """Open the object for binary reading, whatever mode is requested."""
        return io.BufferedReader(open_arrow_file(self), _READ_BUFFER_BYTES)

    def upload_file(self, source: Path) -> None:
        """Upload the local file `source`. The object becomes visible only when it is complete."""
        from pyarrow.fs import copy_files

        with self._open_filesystem() as filesystem:
            copy_files(
                str(source),
                self._bucket_and_key,
                destination_filesystem=filesystem,
                use_threads=False,
            )

    def delete_recursively(self) -> None:
        """Delete this object, or all objects under this prefix. A missing path is not an error."""
        if not self.exists():
            return
        with self._open_filesystem() as filesystem:
            if self.is_dir():
                filesystem.delete_dir(self._bucket_and_key)
            else:
                filesystem.delete_file(self._bucket_and_key)

    @property
    def _bucket_and_key(self) -> str:
        """The path as pyarrow expects it: `bucket/key`."""
        return "/".join(self.parts[1:])

    def _get_file_info(self) -> Any:
        from pyarrow.fs import FileInfo, FileType

        if self._cached_file_info is not None:
            return self._cached_file_info
        if not self._bucket_and_key:
            return FileInfo("", FileType.NotFound)
        with self._open_filesystem() as filesystem:
            return filesystem.get_file_info(self._bucket_and_key)

    @contextmanager
    def _open_filesystem(self) -> Iterator[Any]:
        """Yield the bucket's `S3FileSystem`, and add this URL to any `OSError` from the block."""
        bucket = self.parts[1]
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        try:
            yield _get_filesystem(bucket, endpoint)
        except OSError as error:
            error_type = PermissionError if "ACCESS_DENIED" in str(error) else type(error)
            raise error_type(f"{self}: {error}") from None


def open_arrow_file(path: Path) -> Any:
    """Open a local file or an S3 object as a seekable `pyarrow.NativeFile`."""
    import pyarrow as pa

    if not isinstance(path, S3Path):
        return pa.OSFile(str(path))
    with path._open_filesystem() as filesystem:
        return filesystem.open_input_file(path._bucket_and_key)


@cache
def _get_filesystem(bucket: str, endpoint: str | None) -> Any:
    from pyarrow import fs

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        # Resolving a bucket's region queries AWS, which does not host a custom endpoint's buckets.
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint,
        connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        request_timeout=_REQUEST_TIMEOUT_SECONDS,
    )
