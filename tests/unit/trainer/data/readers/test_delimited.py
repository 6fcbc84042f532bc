"""CSV and TSV files are read in every common dialect, or rejected with the line and the cause."""

import gzip

import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import (
    CLICK_COLUMNS,
    CLICK_CSV,
    CLICK_FEATURES,
    decode_columns,
    prepare_click_log,
    read_rows,
    write_input,
)

DIALECTS = {
    "standard": CLICK_CSV,
    "tabs": CLICK_CSV.replace(",", "\t"),
    "pipes": CLICK_CSV.replace(",", "|"),
    "decimal commas": CLICK_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "quoted decimal commas": CLICK_CSV.replace("1.5", '"1,5"').replace("1234.25", '"1234,25"'),
    "digit grouping": CLICK_CSV.replace("1234.25", '"1,234.25"'),
    "byte order mark and CRLF": CLICK_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR line endings": CLICK_CSV.replace("\n", "\r"),
    "no final newline": CLICK_CSV.strip(),
    "title lines": 'Click log "May,,\nby user_id\n\n' + CLICK_CSV,
    "empty rows": "\n" + CLICK_CSV.replace("\n0,7", "\n\n,,\n  \n0,7") + ",,\n\n",
    "header case": CLICK_CSV.replace("click,user_id,price", "Click, User ID ,PRICE"),
    "spaces after delimiters": CLICK_CSV.replace(",", ", "),
    "trailing delimiters": CLICK_CSV.replace("\n", ",\n"),
    "boolean labels": CLICK_CSV.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,"),
    "negative labels": CLICK_CSV.replace("\n0,", "\n-1.0,"),
    "null marker": CLICK_CSV.replace("615,", "615,N/A"),
    "gzip": gzip.compress(CLICK_CSV.encode()),
}

# Each entry has a file's contents and a pattern of the error message.
MALFORMED_FILES = {
    "too few columns": (CLICK_CSV + "\n1,a\n1,b,2\n", "line 8: the row has 2 columns, not 3"),
    "misspelled column": (
        CLICK_CSV.replace("user_id", "userid"),
        "no column 'user_id'. Did you mean 'userid'",
    ),
    "duplicate column": (CLICK_CSV.replace("price", "user_id"), "2 columns named 'user_id'"),
    "header only": ("click,user_id,price\n", "has no rows"),
    "wrong encoding": (CLICK_CSV.encode("cp1250"), r"line 5: this is not utf-8.*data\.encoding"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("overrides", [[], CLICK_FEATURES], ids=["inferred", "explicit"])
def test_every_dialect_gives_the_same_values(tmp_path, dialect, overrides):
    dataset = prepare_click_log(tmp_path, DIALECTS[dialect], *overrides)
    assert decode_columns(dataset) == CLICK_COLUMNS


@pytest.mark.parametrize(
    ("body", "first_text", "second_text"),
    [
        ('a,"one\ntwo"\nb,three\n', "one\ntwo", "three"),
        ('a,"she said \\"yes, no\\" twice"\nb,"C:\\"\n', 'she said "yes, no" twice', "C:\\"),
        ("a,one\nlabel,text\nb,two\n\ufefflabel,text\n", "one", "two"),
        ("a,one\rtwo\r\r\nb,three\r\n", "one two", "three"),
    ],
    ids=["quoted newline", "backslash escapes", "repeated headers", "stray carriage returns"],
)
def test_text_cells_from_other_tools_are_read(tmp_path, body, first_text, second_text):
    path = write_input(tmp_path / "a.csv", f"label,text\n{body}")
    assert read_rows(path, ["label", "text"]) == [["a", first_text], ["b", second_text]]


def test_explicit_delimiter_overrides_detection(tmp_path):
    text = "click^user_id^a,b,c\n1^007^x\n0^7^y\n"
    dataset = prepare_click_log(tmp_path, text, "data.delimiter=^", "data.categorical=user_id")
    assert decode_columns(dataset) == {"click": [1, 0], "user_id": ["007", "7"]}


def test_headerless_utf16_file_is_read_with_explicit_columns_and_encoding(tmp_path):
    _, body = CLICK_CSV.split("\n", 1)
    overrides = ["data.encoding=utf-16", "data.columns=[click,user_id,price]"]
    dataset = prepare_click_log(tmp_path, body.encode("utf-16"), *overrides)
    assert decode_columns(dataset) == CLICK_COLUMNS


def test_criteo_format_needs_no_column_settings(tmp_path):
    integer_cells = ["", "-1"] * 6 + ["5"]
    hexadecimal_cells = ["00e1", "1e10"] * 13
    rows = [[label, *integer_cells, *hexadecimal_cells] for label in ["0", "1"]]
    text = "".join("\t".join(row) + "\n" for row in rows)

    dataset = prepare_click_log(tmp_path, text, "data.label=label", "data.format=criteo")

    columns = decode_columns(dataset)
    assert len(columns) == 40
    assert [columns[name][0] for name in ["i1", "i13", "c1", "c26"]] == [None, 5, "00e1", "1e10"]


@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_malformed_file_is_rejected_with_the_cause(tmp_path, case):
    contents, message = MALFORMED_FILES[case]
    with pytest.raises(UserError, match=message):
        prepare_click_log(tmp_path, contents, *CLICK_FEATURES)
