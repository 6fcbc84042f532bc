"""Logging setup: rank 0 logs to standard error, and every rank logs to its own file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_package_logger = logging.getLogger("shardvec")
_warnings_logger = logging.getLogger("py.warnings")


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up on each call: the progress bar replaces it, in order to print
        # messages above the bar.
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging(*, quiet: bool) -> None:
    """Send this package's messages of level INFO and above to standard error, unless `quiet`.

    Python warnings go only to the log files, since users cannot act on those of libraries.
    """
    _package_logger.setLevel(logging.DEBUG)
    _package_logger.propagate = False
    handler = logging.NullHandler() if quiet else _StandardErrorHandler(logging.INFO)
    _package_logger.handlers = [handler]

    _warnings_logger.propagate = False
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a full disk is reported by the next other write that fails


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append all messages and warnings to `path`, and the traceback if the block raises."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for logger in (_package_logger, _warnings_logger):
        logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        _package_logger.debug("Failed", exc_info=True)
        error.add_note(f"The traceback is in {path}.")
        raise
    finally:
        for logger in (_package_logger, _warnings_logger):
            logger.removeHandler(handler)


def format_metrics(metrics: dict[str, float]) -> str:
    """Format `metrics` for a log line, as in "auc 0.8012  logloss 0.4471"."""
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
