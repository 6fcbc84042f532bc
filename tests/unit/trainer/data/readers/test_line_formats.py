"""Reading libFM files, whose rows are a label followed by `index:value` entries."""

from tests.prepared_data import decode_columns, prepare_click_log


def prepare_libfm(directory, text):
    return prepare_click_log(directory, text, "data.label=label", file_name="log.libfm")


def test_libfm_rows_of_equal_length_give_one_feature_for_each_position(tmp_path):
    dataset = prepare_libfm(tmp_path, "1 3:1 8:0.5\n-1 4:1 8:2\n")
    assert decode_columns(dataset) == {"click": [1, 0], "f1": ["3", "4"], "f2": ["8", "8"]}
    assert dataset.map_split_arrays("train")["id1-weights"].tolist() == [0.5, 2]


def test_libfm_rows_of_different_lengths_give_one_list_feature(tmp_path):
    dataset = prepare_libfm(tmp_path, "1 3:1 8:1\n0 4:1\n")
    assert decode_columns(dataset)["features"] == [["3", "8"], ["4"]]
