"""Enforcement of `data.max_bad_rows`, the number of malformed rows that may be skipped."""

import logging
from collections.abc import Callable

from ....sharding.errors import UserError

log = logging.getLogger(__name__)


class BadRowCounter:
    """A count of malformed rows, which raises an error once it exceeds `budget`."""

    def __init__(self, budget: int, count: int = 0) -> None:
        self.budget = budget
        self.count = count

    def add_rows(self, row_count: int, describe_first_row: Callable[[], str]) -> None:
        """Count `row_count` more malformed rows.

        Args:
            row_count: The number of rows, which may be 0.
            describe_first_row: Returns the location and the error of the first of them. It is
                called only on failure, because computing a line number can read the whole file.

        Raises:
            UserError: If the total exceeds the budget.
        """
        self.count += row_count
        if row_count and self.count > self.budget:
            total = f" That makes {self.count:,} bad rows." if self.budget else ""
            raise UserError(f"{describe_first_row()}{total} data.max_bad_rows is {self.budget:,}.")

    def log_skipped_rows(self) -> None:
        """Log a warning if any rows were skipped."""
        if self.count:
            noun = "rows" if self.count > 1 else "row"
            log.warning("Skipped %s bad %s", f"{self.count:,}", noun)
