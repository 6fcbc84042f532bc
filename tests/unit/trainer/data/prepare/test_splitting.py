"""Splitting the training files into training and validation rows with `data.split`."""

import numpy as np
import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import UNKNOWN_KEY, decode_columns, prepare_click_log


@pytest.mark.parametrize("time_template", ["2024-01-{:02}", "{}/01/2024", "Jan {}, 2024", "{}"])
def test_time_split_holds_out_the_latest_rows_from_training_and_statistics(tmp_path, time_template):
    days = np.random.default_rng(0).permutation(20) + 1
    text = "click\tuser\tday\tprice\n"
    text += "".join(f"{day % 2}\tu{day}\t{time_template.format(day)}\t{day}\n" for day in days)
    overrides = ["data.split={valid: 0.2, by: time, time: day}", "data.transform=standard"]

    dataset = prepare_click_log(tmp_path, text, *overrides)

    validation_columns = decode_columns(dataset, "valid")
    assert sorted(validation_columns["price"]) == [17, 18, 19, 20]
    assert validation_columns["user"] == [UNKNOWN_KEY] * 4
    assert dataset.summary.features.numbers[0].mean == 8.5  # of the prices 1 to 16


def test_time_split_rejects_ambiguous_dates(tmp_path):
    text = "click,user,day\n1,a,01/02/2024\n0,b,03/02/2024\n"
    with pytest.raises(UserError, match=r"two ways.*time_format"):
        prepare_click_log(tmp_path, text, "data.split={valid: 0.5, by: time, time: day}")


@pytest.mark.parametrize(("method", "holds_out_suffix"), [("random", False), ("order", True)])
def test_every_row_is_in_exactly_one_split(tmp_path, method, holds_out_suffix):
    text = "click,user,price\n" + "".join(f"{index % 2},u,{index}\n" for index in range(2000))

    dataset = prepare_click_log(tmp_path, text, "data.split.valid=0.25", f"data.split.by={method}")

    training_indices = decode_columns(dataset)["price"]
    validation_indices = decode_columns(dataset, "valid")["price"]
    assert sorted(training_indices + validation_indices) == list(range(2000))
    assert abs(len(validation_indices) - 500) < 50
    assert (min(validation_indices) == 1500) == holds_out_suffix
