"""Dividing a file into parts changes neither the prepared data nor the line numbers in errors."""

import pyarrow.parquet as pq
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import (
    MULTIPART_ROW_COUNT,
    format_csv,
    format_json_lines,
    generate_multipart_table,
    prepare_multipart_log,
    write_input,
)
from tests.small_limits import use_small_limits

TABLE = generate_multipart_table()
VALIDATION_FRACTION = 0.3
BAD_LINE_NUMBERS = [700, 1400, 2100]
BAD_LINES = {
    "invalid label": b"maybe,u,t,1,x",
    "missing columns": b"1,u",
    "invalid byte": b"1,\xff,t,1,x",
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with `TABLE` in several formats."""
    directory = tmp_path_factory.mktemp("formats")
    csv_bytes = format_csv(TABLE)
    write_input(directory / "standard.csv", csv_bytes)

    title = "Report\r\n\r\n".encode("utf-8-sig")
    write_input(directory / "titled.csv", title + csv_bytes.replace(b"\n", b"\r\n"))

    # Quoted newlines occur only near the end, so the start of the file appears safe to split.
    multiline_row_count = 300
    notes = ["x" * 120] * (MULTIPART_ROW_COUNT - multiline_row_count)
    notes += ["one,\ntwo\n" + "y\n" * 30] * multiline_row_count
    write_input(directory / "multiline.csv", format_csv(TABLE.append_column("note", [notes])))

    write_input(directory / "rows.jsonl", format_json_lines(TABLE.to_pydict()).removesuffix("\n"))
    pq.write_table(TABLE, directory / "rows.parquet", row_group_size=170)
    return directory


@pytest.fixture(params=BAD_LINES)
def corrupted_log(request, tmp_path):
    """`TABLE` as CSV, with the same kind of bad row at each of `BAD_LINE_NUMBERS`."""
    lines = format_csv(TABLE).split(b"\n")
    for line_number in BAD_LINE_NUMBERS:
        lines[line_number - 1] = BAD_LINES[request.param]
    return write_input(tmp_path / "log.csv", b"\n".join(lines))


@pytest.mark.parametrize(
    ("file_name", "split_options"),
    [
        ("standard.csv", "by: random"),
        ("titled.csv", "by: random"),
        ("multiline.csv", "by: random"),
        ("rows.jsonl", "by: random"),
        ("rows.parquet", "by: random"),
        ("standard.csv", "by: order"),
        ("standard.csv", "by: time, time: day"),
    ],
)
def test_many_parts_give_the_same_data_as_one(input_directory, tmp_path, file_name, split_options):
    split = f"data.split={{valid: {VALIDATION_FRACTION}, {split_options}}}"
    reference_path = input_directory / "standard.csv"
    expected = prepare_multipart_log(reference_path, tmp_path / "one", split).summary

    with use_small_limits():
        actual = prepare_multipart_log(
            input_directory / file_name, tmp_path / "many", split
        ).summary

    validation_row_count = VALIDATION_FRACTION * MULTIPART_ROW_COUNT
    assert actual.examples["valid"] == pytest.approx(validation_row_count, rel=0.15)
    assert actual.examples == expected.examples
    assert actual.digests == expected.digests


@pytest.mark.parametrize(
    ("max_bad_rows", "message"), [(0, r"line 700\b"), (2, r"line (700|2,100)\b.*3 bad rows")]
)
def test_bad_row_in_a_later_part_is_reported_and_can_be_skipped_on_retry(
    corrupted_log, tmp_path, max_bad_rows, message
):
    with use_small_limits():
        with pytest.raises(UserError, match=message):
            prepare_multipart_log(corrupted_log, tmp_path, f"data.max_bad_rows={max_bad_rows}")
        assert not list(tmp_path.glob("prepared/*/"))

        dataset = prepare_multipart_log(corrupted_log, tmp_path, "data.max_bad_rows=3")

    assert dataset.summary.examples == {"train": MULTIPART_ROW_COUNT - len(BAD_LINE_NUMBERS)}
