"""What a column's name suggests about its values. It decides only what the values leave open."""

import re

from ..readers.base import normalize_column_name

_ID_SUFFIXES = {"id", "ids", "uid", "uuid", "code", "key", "hash"}
_ID_WORDS = {"category", "item", "list", "tag", "tags", "type", "user", "zip", *_ID_SUFFIXES}
_AMOUNT_WORDS = {
    "age",
    "amount",
    "cnt",
    "cost",
    "count",
    "days",
    "duration",
    "hourmin",
    "len",
    "length",
    "ms",
    "n",
    "num",
    "price",
    "score",
    "sec",
    "seconds",
    "size",
    "total",
}
_TIMESTAMP_WORDS = {"date", "datetime", "timestamp", "ts", "dt"}
_CAMEL_CASE_BOUNDARY = "(?<=[a-z])(?=[A-Z])"


class NameHints:
    """The indicative words in a column's name.

    Attributes:
        has_id_suffix: The last word marks an id, as in `zip_code`.
        has_id_word: Any word marks an id, as in `user_group`.
        has_compound_id_word: Any word ends in "id", as in `userid`.
        has_amount_word: Any word marks an amount, as in `num_clicks`.
        has_timestamp_word: Any word marks a point in time, as in `start_date`.
        has_time_word: Any word is "time", which may be a point in time or a duration.
    """

    def __init__(self, name: str) -> None:
        words = normalize_column_name(re.sub(_CAMEL_CASE_BOUNDARY, "_", name)).split("_")
        self.has_id_suffix = words[-1] in _ID_SUFFIXES
        self.has_id_word = not _ID_WORDS.isdisjoint(words)
        self.has_compound_id_word = any(word.endswith("id") for word in words)
        self.has_amount_word = not _AMOUNT_WORDS.isdisjoint(words)
        self.has_timestamp_word = not _TIMESTAMP_WORDS.isdisjoint(words)
        self.has_time_word = "time" in words
