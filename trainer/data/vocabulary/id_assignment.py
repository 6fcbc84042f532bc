"""The mapping between provisional and final ids in a vocabulary update."""

from dataclasses import dataclass

import numpy as np

from ...arrays import find_sorted_indices

NO_ID = -1


@dataclass(frozen=True)
class IdAssignment:
    """Assigns final ids to the keys that an update retains or admits.

    A source key's provisional id is its id in the source, which it retains unless it is evicted.
    New keys have provisional ids from `source_size` on. The admitted ones fill the vacant ids in
    order, and the remainder is appended.

    Attributes:
        source_size: The number of ids in the source vocabulary.
        vacant_ids: The sorted source ids that were vacant already, or whose keys are evicted.
        admitted_ids: The sorted provisional ids of the new keys that are admitted.
    """

    source_size: int
    vacant_ids: np.ndarray
    admitted_ids: np.ndarray

    @property
    def size(self) -> int:
        """The number of final ids, including any that stay vacant."""
        return self.source_size + max(len(self.admitted_ids) - len(self.vacant_ids), 0)

    def get_final_ids(self, provisional_ids: np.ndarray) -> np.ndarray:
        """Return the final ids, with `NO_ID` for keys that are evicted or not admitted."""
        is_vacant = find_sorted_indices(self.vacant_ids, provisional_ids) >= 0
        final_ids = np.where(is_vacant, NO_ID, provisional_ids)

        is_new = provisional_ids >= self.source_size
        admission_indices = find_sorted_indices(self.admitted_ids, provisional_ids[is_new])
        is_admitted = admission_indices >= 0
        vacant_count = len(self.vacant_ids)
        new_ids = np.where(is_admitted, self.source_size + admission_indices - vacant_count, NO_ID)
        fills_vacancy = is_admitted & (admission_indices < vacant_count)
        new_ids[fills_vacancy] = self.vacant_ids[admission_indices[fills_vacancy]]

        final_ids[is_new] = new_ids
        return final_ids

    def get_provisional_ids(self, final_range: range) -> np.ndarray:
        """Return the provisional id for each id in `final_range`, or `NO_ID` if it is vacant."""
        provisional_ids = np.arange(final_range.start, final_range.stop)

        # The n-th admitted key fills the n-th vacant id. There may be fewer keys than vacancies.
        start, stop = self.vacant_ids.searchsorted([final_range.start, final_range.stop])
        vacancies = self.vacant_ids[start:stop] - final_range.start
        filling_ids = self.admitted_ids[start:stop]
        provisional_ids[vacancies] = NO_ID
        provisional_ids[vacancies[: len(filling_ids)]] = filling_ids

        appended = slice(max(self.source_size - final_range.start, 0), None)
        admission_indices = provisional_ids[appended] - self.source_size + len(self.vacant_ids)
        provisional_ids[appended] = self.admitted_ids[admission_indices]
        return provisional_ids
