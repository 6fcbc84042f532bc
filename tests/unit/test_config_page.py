"""docs/config.md, read as a user reads it, agrees with the configs that runs really get."""

import re
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import yaml

from shardvec.sharding.errors import UserError
from shardvec.trainer.config.loader import list_shipped_configs
from shardvec.trainer.models.registry import load_model
from tests import config_page

KINDS = list(list_shipped_configs())
WORD_KINDS = ["cbow", "fasttext", "glove", "sgns"]
DENSE_KINDS = [kind for kind in KINDS if kind not in WORD_KINDS]
CLICK_KINDS = [kind for kind in DENSE_KINDS if kind not in ("classifier", "sequence", "two_tower")]

REQUIRED = "*required*"
COLUMN = "user"  # stands for the `*` in a key
# Values for the settings that the page marks as required.
REQUIRED_VALUES = {
    "run_dir": "run",
    "data.train": "train.csv",
    "data.label": COLUMN,
    "data.user": COLUMN,
    "data.item": "item",
    "model.module": "network.py:Network",
    "model.history": "past",
    "model.candidate": "item",
}
VALIDATION_OVERRIDE = "data.split.valid=0.1"


class Setting(NamedTuple):
    """A row of the page."""

    default: object
    conditional_defaults: dict[str, object]  # by the condition's text, without its links


@cache
def read_sections():
    """Return the text of each of the page's sections, by its anchor."""
    sections = {}
    for section in config_page.PAGE.read_text().split("\n## ")[1:]:
        title, _, text = section.partition("\n")
        sections[title.strip("`").lower().replace(" ", "-")] = text
    return sections


def parse_value(text):
    if text == REQUIRED:
        return REQUIRED
    if text == "*unset*":
        return None
    return yaml.safe_load(text.strip("`"))


def parse_setting(default_cell):
    default, *alternatives = default_cell.split("; ")
    conditional_defaults = {}
    for alternative in alternatives:
        value, _, condition = alternative.partition(" ")
        condition = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", condition)
        conditional_defaults[condition] = parse_value(value)
    return Setting(parse_value(default), conditional_defaults)


@cache
def read_settings(kind):
    """Return the rows of the model's table, and of the tables that it links to, by key."""
    sections = read_sections()
    linked_anchors = re.findall(r"\]\(#(.*?)\)", sections[kind])
    text = "".join(sections[anchor] for anchor in [kind, *linked_anchors])

    settings = {}
    for key, default in re.findall(r"^\| `(.*?)` \| (.*?) \|", text, re.M):
        assert key not in settings, f"{key} is listed twice for {kind}"
        settings[key] = parse_setting(default)
    return settings


def list_required_overrides(kind):
    return [
        f"{key}={REQUIRED_VALUES[key]}"
        for key, setting in read_settings(kind).items()
        if setting.default == REQUIRED and key != "model.kind"
    ]


def load_model_with_optional_sections(kind, *overrides):
    """Load the model with `warm_start`, and one entry in each of its per-column sections."""
    overrides = [*list_required_overrides(kind), "warm_start.source=source", *overrides]
    if kind in DENSE_KINDS:
        overrides.append(f"data.features.{COLUMN}={{}}")
    if kind in CLICK_KINDS:
        overrides.append(f"data.heads.{COLUMN}={{}}")
    return load_model(kind, overrides)


def flatten_values(tree, prefix=""):
    """Return the values by the page's keys. Unlike `flatten_tree`, it retains empty dicts."""
    values = {}
    for name, value in tree.items():
        key = prefix + name
        if isinstance(value, dict) and value:
            values |= flatten_values(value, f"{key}.")
        else:
            values[re.sub(rf"\.{COLUMN}\.", ".*.", key)] = value
    return values


def assert_defaults_match(model, conditions=()):
    """Compare every value that the user did not set with the page's default under `conditions`."""
    config = model.config
    actual = flatten_values(config.model_dump(mode="json"))
    if actual.get("data.split", {}) is None:
        del actual["data.split"]  # an optional section that is absent
    actual = {key: value for key, value in actual.items() if key not in config.user_keys}

    if config.model.kind == "classifier" and config.model.encoder == "mean":
        conditions = [*conditions, "with the `mean` encoder"]
    expected = {}
    for key, setting in read_settings(config.model.kind).items():
        if key in actual:
            expected[key] = setting.default
            for condition, value in setting.conditional_defaults.items():
                if condition in conditions:
                    expected[key] = value
    assert actual == expected


def apply_data_defaults(model, example_count, id_count=1, label_count=1):
    """Resolve the config as a new run does for prepared data of this size."""
    features = SimpleNamespace(
        tables={COLUMN: SimpleNamespace(size=id_count)}, heads=[None] * label_count
    )
    summary = SimpleNamespace(examples={"train": example_count}, features=features)
    return model.with_defaults(model.get_data_defaults(summary))


def test_page_is_current():
    assert config_page.PAGE.read_text() == config_page.render_page(), (
        "Run python -m tests.config_page"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_page_lists_exactly_the_settings_of_the_model(kind):
    overrides = [VALIDATION_OVERRIDE] if kind in DENSE_KINDS else []
    config = load_model_with_optional_sections(kind, *overrides).config
    assert read_settings(kind).keys() == flatten_values(config.model_dump(mode="json")).keys()


@pytest.mark.parametrize("kind", KINDS)
def test_settings_marked_as_required_cannot_be_omitted(kind):
    overrides = list_required_overrides(kind)
    for omitted in overrides:
        key = omitted.partition("=")[0]
        with pytest.raises(UserError, match=f"{key} is required"):
            load_model(kind, [override for override in overrides if override != omitted])


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_match_the_resolved_config(kind):
    assert_defaults_match(load_model_with_optional_sections(kind))


@pytest.mark.parametrize("kind", DENSE_KINDS)
def test_defaults_match_with_validation_data(kind):
    model = load_model_with_optional_sections(kind, VALIDATION_OVERRIDE)
    assert_defaults_match(model, ["with validation data"])


def test_classifier_defaults_match_with_another_encoder():
    assert_defaults_match(load_model_with_optional_sections("classifier", "model.encoder=lstm"))


@pytest.mark.parametrize("kind", DENSE_KINDS)
@pytest.mark.parametrize(
    ("data_size", "conditions"),
    [
        ({"example_count": 10_000_000}, []),
        ({"example_count": 100_000, "id_count": 1000}, ["on dense data", "on small data"]),
        ({"example_count": 1_000_000, "id_count": 500_000}, ["on sparse data"]),
        (
            {"example_count": 1_000_000, "id_count": 500_000, "label_count": 2},
            ["on sparse data", "on sparse data with several labels"],
        ),
    ],
    ids=["large", "small-dense", "sparse", "sparse-multi-label"],
)
def test_defaults_match_those_derived_from_the_data(kind, data_size, conditions):
    model = load_model_with_optional_sections(kind, VALIDATION_OVERRIDE)
    model = apply_data_defaults(model, **data_size)
    assert_defaults_match(model, ["with validation data", *conditions])


def test_every_link_leads_to_an_existing_heading():
    links = set(re.findall(r"\]\((.*?)\)", config_page.PAGE.read_text()))
    for link in links:
        name, _, anchor = link.partition("#")
        text = (config_page.PAGE.parent / (name or config_page.PAGE.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors, link
