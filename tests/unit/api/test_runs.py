"""The errors that `shardvec.train` and `shardvec.Run` raise before they start a process."""

import pytest

import shardvec


def test_misspelled_nested_setting_gets_a_suggestion(tmp_path):
    settings = {"model": {"dmi": 3}, "data.train": tmp_path, "run_dir": tmp_path}

    with pytest.raises(shardvec.UserError, match=r"Did you mean 'model\.dim'"):
        shardvec.train("sgns", settings)


def test_directory_without_a_run_is_rejected(tmp_path):
    with pytest.raises(shardvec.UserError, match="is not a run directory"):
        shardvec.Run(tmp_path)
