"""Invalid `train` commands that a new user may type, and the files that they refer to.

Each case is a command's arguments and a pattern for its error, which names the cause and the fix.
"""

import shutil

import pytest

CLICKS = "dcnv2 data.train=log.csv data.label=click run_dir=run"
WORDS = "sgns data.train=text.txt run_dir=run"

_TRAINING_ERRORS = {
    "misspelled_config": (
        "sgn data.train=text.txt run_dir=run",
        r"No config file.*'sgn'.*Did you mean 'sgns'",
    ),
    "missing_run_dir": ("sgns data.train=text.txt", r"run_dir is required\. Add run_dir="),
    "override_without_key": ("sgns text.txt run_dir=run", r"An override is key=value.*'text\.txt'"),
    "misspelled_file": (
        f"{WORDS} data.train=txet.txt",
        r"txet\.txt does not exist\. Did you mean 'text\.txt'",
    ),
    "empty_directory": (f"{WORDS} data.train=empty", r"empty holds no regular file\. Name a file"),
    "table_as_text": (
        f"{WORDS} data.train=log.csv",
        r"looks like a table\. Name its column of text with data\.column",
    ),
    "wrong_encoding": (
        f"{WORDS} data.train=latin.txt",
        r"latin\.txt, line 1: this is not utf-8.*set data\.encoding",
    ),
    "empty_vocabulary": (
        f"{WORDS} data.min_count=999",
        r"vocabulary is empty.*Lower data\.min_count",
    ),
    "misspelled_key": (
        f"{WORDS} model.windw=3",
        r"Unknown key model\.windw\. Did you mean 'model\.window'",
    ),
    "wrong_type": (f"{WORDS} model.dim=big", r"model\.dim: Input should be a valid integer.*'big'"),
    "unknown_device": (
        f"{WORDS} train.device=gpu",
        r"train\.device: Input should be 'auto', 'cpu' or 'cuda'",
    ),
    "run_dir_is_a_file": (
        f"{WORDS} run_dir=text.txt",
        r"run_dir.*text\.txt is a file\. Name a directory",
    ),
    "run_dir_has_user_files": (
        f"{WORDS} run_dir=project",
        r"would overwrite.*config\.yaml\. Choose another run_dir",
    ),
    "run_dir_has_another_model": (
        f"{CLICKS} run_dir=words",
        r"model\.kind was sgns.*choose a new run_dir",
    ),
    "misspelled_column": (
        f"{CLICKS} data.label=clik",
        r"has no column 'clik'\. Did you mean 'click'",
    ),
    "nonbinary_label": (
        f"{CLICKS} data.label=price data.heads.price.loss=binary",
        r"line 2, column 'price'.*is not a label: use 0 and 1",
    ),
    "nonnumeric_column": (
        f"{CLICKS} data.numeric=[user] data.categorical=[item]",
        r"column 'user'.*not a number.*data\.max_bad_rows",
    ),
    "list_without_brackets": (
        f"{CLICKS} data.categorical=user,item",
        r"no column 'user,item'.*\[user,item\]",
    ),
    "mapping_without_space": (
        f"{CLICKS} data.features.user={{mapping:hash}}",
        r"mapping:hash.*space after",
    ),
    "missing_item_column": (
        "two_tower data.train=log.csv data.user=user run_dir=run",
        r"data\.item is required\. Add",
    ),
}
TRAINING_ERRORS = [pytest.param(*case, id=name) for name, case in _TRAINING_ERRORS.items()]


def create_input_files(directory, click_log, word_run):
    """Fill `directory` with the files and directories that the cases name."""
    shutil.copy(click_log, directory / "log.csv")
    shutil.copytree(word_run, directory / "words")
    (directory / "text.txt").write_text("a b c\n" * 9)
    (directory / "latin.txt").write_text("café", encoding="cp1252")
    (directory / "empty").mkdir()
    (directory / "project").mkdir()
    (directory / "project/config.yaml").touch()
