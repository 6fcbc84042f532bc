"""The rows of a table that a set of words uses, and how often training updates each row."""

from typing import NamedTuple, Self

import torch

from ....sharding.unique import find_unique
from .row_lists import RowLists


class DistinctWords(NamedTuple):
    """The distinct words of one step, or the whole vocabulary.

    Attributes:
        ids: In ascending order.
        frequencies: Each word's occurrences after subsampling, per token of text.
        absent_frequencies: For each word, an estimate of the summed frequency of the words like it
            that do not occur in the step. None for the whole vocabulary.
    """

    ids: torch.Tensor
    frequencies: torch.Tensor
    absent_frequencies: torch.Tensor | None


class RowFrequencies(NamedTuple):
    """Distinct rows of one table."""

    table: str
    ids: torch.Tensor
    frequencies: torch.Tensor  # updates per token of text

    @classmethod
    def from_lists(
        cls, table: str, table_size: int, lists: RowLists, words: DistinctWords
    ) -> tuple[Self, RowLists]:
        """Sum the frequencies of the words that share each row.

        Args:
            table: The table's name.
            table_size: Its number of rows.
            lists: A list of row ids for each of `words`.
            words: The words.

        Returns:
            The distinct rows, and `lists` with each id replaced by its index among them.
        """
        ids, row_indices = find_unique(lists.slots, table_size)
        lengths = lists.bounds.diff()
        zeros = words.frequencies.new_zeros(len(ids))

        def sum_by_row(word_values: torch.Tensor) -> torch.Tensor:
            values = word_values.repeat_interleave(lengths, output_size=len(row_indices))
            return zeros.index_add(0, row_indices, values)

        frequencies = sum_by_row(words.frequencies)
        if words.absent_frequencies is not None:
            # A row is listed because one word has it. Only further words with the same row are
            # evidence that absent words share it too.
            word_counts = sum_by_row(torch.ones_like(words.absent_frequencies))
            frequencies += sum_by_row(words.absent_frequencies) * (1 - 1 / word_counts)
        return cls(table, ids, frequencies), lists._replace(slots=row_indices.int())
