"""Data for the demo that needs no download."""

import re
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

# Shardvec depends on all of these, directly or through torch.
_CORPUS_PACKAGES = ["numpy", "sympy", "networkx", "torch", "numba", "pyarrow", "pydantic", "rich"]
_MIN_SPACES_PER_PARAGRAPH = 5
_WORD_PATTERN = re.compile(rb"[a-z]{2,}")

_ROWS_PER_USER = 200
_ROWS_PER_ITEM = 400
_MIN_USER_COUNT = 20
_MIN_ITEM_COUNT = 10
_CATEGORY_COUNT = 4
_PREFERENCE_LOGIT = 2  # added when the item is in the user's preferred category
_LOG_PRICE_MEAN = 3
_LOG_PRICE_STD = 0.7


def write_docstring_corpus(path: Path) -> None:
    """Write the prose in the docstrings of Python and its packages, one paragraph per line."""
    paragraphs = (
        paragraph
        for source_path in _list_source_files()
        for paragraph in _extract_paragraphs(source_path.read_bytes())
    )
    distinct_paragraphs = dict.fromkeys(paragraphs)  # many docstrings are copies of others
    path.write_bytes(b"\n".join(distinct_paragraphs))


def _list_source_files() -> list[Path]:
    """Return the Python files of the standard library and `_CORPUS_PACKAGES`, without tests."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    paths = [*standard_library.glob("*.py"), *standard_library.glob("*/*.py")]
    for package in _CORPUS_PACKAGES:
        spec = find_spec(package)
        if spec:
            paths += Path(spec.origin or "").parent.rglob("*.py")
    return sorted(path for path in paths if not _is_test_file(path))


def _is_test_file(path: Path) -> bool:
    return any(part in ("test", "tests") for part in path.parts[-3:])


def _extract_paragraphs(source: bytes) -> Iterator[bytes]:
    """Yield each prose paragraph of the docstrings in `source`, as lowercase words."""
    docstrings = source.split(b'"""')[1::2]
    for docstring in docstrings:
        for paragraph in docstring.split(b"\n\n"):
            is_doctest = b">>>" in paragraph
            if not is_doctest and paragraph.count(b" ") >= _MIN_SPACES_PER_PARAGRAPH:
                yield b" ".join(_WORD_PATTERN.findall(paragraph.lower()))


def write_synthetic_clicks(path: Path, row_count: int = 120_000, seed: int = 0) -> None:
    """Write a CSV file with the columns `click`, `user`, `item` and `price`.

    Clicks follow a logistic model: users click popular items, cheap items, and items of their
    preferred category.

    Args:
        path: The output file.
        rows: The number of rows. The numbers of users and items grow with it.
        seed: The seed of all random draws.
    """
    generator = np.random.default_rng(seed)
    user_count = max(row_count // _ROWS_PER_USER, _MIN_USER_COUNT)
    item_count = max(row_count // _ROWS_PER_ITEM, _MIN_ITEM_COUNT)

    users = generator.integers(user_count, size=row_count)
    items = generator.integers(item_count, size=row_count)
    prices = generator.lognormal(_LOG_PRICE_MEAN, _LOG_PRICE_STD, row_count).round(2)
    preferred_categories = generator.integers(_CATEGORY_COUNT, size=user_count)
    popularity_logits = generator.normal(loc=-1, scale=1, size=item_count)

    is_preferred = preferred_categories[users] == items % _CATEGORY_COUNT
    preference_logits = np.where(is_preferred, _PREFERENCE_LOGIT, 0)
    logits = popularity_logits[items] + preference_logits - (np.log(prices) - _LOG_PRICE_MEAN)
    is_clicked = generator.logistic(size=row_count) < logits

    columns = {
        "click": is_clicked.astype(int),
        "user": np.char.add("u", users.astype(str)),
        "item": items,
        "price": prices,
    }
    pa.csv.write_csv(pa.table(columns), path, pa.csv.WriteOptions(quoting_style="none"))
