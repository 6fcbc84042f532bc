"""The HTML page of `shardvec report`."""

from html.parser import HTMLParser

import pytest

from shardvec.trainer.monitoring.report import write_report


class ParsedPage(HTMLParser):
    """The tag names, text nodes and link targets of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = set()
        self.links = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.add(text)


@pytest.fixture(scope="module")
def click_report(monitored_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(monitored_run.path, path)
    return ParsedPage(path)


def test_click_report_has_metric_calibration_and_shard_charts(click_report):
    assert {"auc", "predicted probability", "Shard balance", "exchange"} <= click_report.texts


def test_keys_are_escaped(click_report, markup_keys):
    assert set(markup_keys) <= click_report.texts
    assert "script" not in click_report.tags


def test_report_loads_no_external_resources(click_report):
    assert [link for link in click_report.links if not link.startswith("#")] == []


def test_word_report_labels_its_vectors(word_run, tmp_path):
    write_report(word_run, tmp_path / "report.html")

    assert any(text.startswith("t3_é") for text in ParsedPage(tmp_path / "report.html").texts)
