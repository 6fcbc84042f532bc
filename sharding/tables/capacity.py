"""The padded length of a tensor whose true length varies from step to step."""

import math

_HEADROOM = 1.03  # so that most later steps fit


class Capacity:
    """A length that only grows, and so soon stops changing. CUDA graphs need constant shapes."""

    def __init__(self) -> None:
        self._length = 0

    def reserve(self, required_length: int) -> int:
        """Return the capacity, after raising it to at least `required_length`."""
        if required_length > self._length:
            self._length = math.ceil(required_length * _HEADROOM)
        return self._length
