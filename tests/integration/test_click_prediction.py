"""How `predict` treats the rows and columns of a click model's input file."""

import pandas as pd
import pytest

from shardvec import UserError
from tests.integration.model_support import predict_scores
from tests.integration.synthetic_logs import (
    SINGLE_LABEL_OVERRIDES,
    generate_multi_label_log,
    write_multi_label_train_log,
)
from tests.support import predict_on_file


@pytest.fixture(scope="module")
def bad_row_tolerant_run(train_model, click_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("tolerant")
    return train_model("dcnv2", run_dir, *click_overrides, "data.max_bad_rows=5")


def write_rows(directory, price):
    """Write a row whose features are all missing, followed by a row with `price`."""
    path = directory / "rows.csv"
    path.write_text(f"note,user,item,price\nx,,,\ny,u1,2,{price}\n")
    return path


def test_bad_row_is_an_error_despite_max_bad_rows(bad_row_tolerant_run, world, tmp_path):
    path = write_rows(tmp_path, price="cheap")

    with pytest.raises(UserError, match="line 3, column 'price'"):
        predict_scores(world, bad_row_tolerant_run, path)


def test_row_without_any_feature_is_scored(bad_row_tolerant_run, world, tmp_path):
    path = write_rows(tmp_path, price=3)

    assert len(predict_scores(world, bad_row_tolerant_run, path)) == 2


def test_output_cannot_overwrite_the_input(bad_row_tolerant_run, world, tmp_path):
    path = write_rows(tmp_path, price="cheap")
    contents = path.read_text()

    with pytest.raises(UserError, match="is the input"):
        predict_on_file(world, bad_row_tolerant_run, path, output=path)
    assert path.read_text() == contents


@pytest.fixture(scope="module")
def single_label_run(train_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single-label")
    log = write_multi_label_train_log(directory)
    return train_model("dcnv2", directory / "run", f"data.train={log}", *SINGLE_LABEL_OVERRIDES)


@pytest.fixture(scope="module")
def passthrough_input(tmp_path_factory):
    """Rows with values that a conversion would alter, and a column named like the output's."""
    rows = generate_multi_label_log(seed=3, row_count=9000)
    rows = rows.assign(note=["=1+1", None, "007"] * 3000, score=2**60)
    path = tmp_path_factory.mktemp("passthrough") / "rows.parquet"
    rows.to_parquet(path)
    return path


def test_passthrough_columns_are_unchanged(single_label_run, world, passthrough_input):
    columns = ["note", "seconds", "score"]

    output = pd.DataFrame(
        predict_on_file(world, single_label_run, passthrough_input, keep=tuple(columns))
    )

    assert list(output) == ["note", "seconds", "input_score", "score"]
    actual = output.drop(columns="score").rename(columns={"input_score": "score"})
    pd.testing.assert_frame_equal(actual, pd.read_parquet(passthrough_input)[columns])


def test_passthrough_formula_is_escaped_in_csv(
    single_label_run, world, passthrough_input, tmp_path
):
    output = tmp_path / "output.csv"

    predict_on_file(world, single_label_run, passthrough_input, output, keep=("note",))

    assert output.read_text().splitlines()[1].startswith('"\'=1+1",')
