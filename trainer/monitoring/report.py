"""The report of a run: one self-contained HTML page, without scripts, fonts or image files.

Each `_render_..._section` function yields the HTML fragments of one section. A section without
fragments is omitted.
"""

import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from ...sharding.io.files import write_text_atomically
from ..models.registry import load_stored_model, open_vectors
from ..runs.run_directory import RunDirectory
from ..runs.state import Increment, RunState
from . import charts

Records = list[dict[str, Any]]  # lines of metrics.jsonl

_MAX_TABLES = 4  # only the largest embedding tables are shown
_MIN_VISIBLE_SKEW = 1e-6
_STEP_PHASES = ("data", "exchange", "compute")
# Statistics of an increment's vocabulary changes: those that are plotted, and those that are
# tabulated, with their format specifications.
_PLOTTED_CHANGES = ("ids", "admitted", "expired")
_TABULATED_CHANGES = {"admitted": ",", "expired": ",", "unknown": ".1%"}

_STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
section { display: flex; flex-wrap: wrap; gap: 1rem } svg { max-width: 100%; height: auto }
th { text-align: left; padding-right: 2rem; font-weight: 600 } pre, section { overflow: auto }
"""


def write_report(run_directory: Path, output_path: Path) -> None:
    """Write the report of a run, finished or not. Its curves cover the latest increment only."""
    run = RunDirectory(run_directory)
    state = run.read_state()
    records = _select_latest_increment(run.read_metrics())
    summary = json.loads(run.summary.read_bytes()) if run.summary.exists() else {}

    metric_names = list(state.position.best_metrics)
    request_counts = summary.get("row_requests_by_rank", [])
    with charts.use_chart_style():
        sections = {
            "Increments": "".join(_render_increments_section(state.increments)),
            "Training": "".join(_render_training_section(records, metric_names)),
            "Calibration": "".join(_render_calibration_section(records, state.position.best_step)),
            "Shard balance": "".join(_render_balance_section(records, request_counts)),
            "Vectors": "".join(_render_vectors_section(run)),
        }

    overview = _build_overview(state, records, summary)
    page = _render_page(run_directory.absolute().name, overview, sections, state.config)
    write_text_atomically(output_path, page)


def _select_latest_increment(records: Records) -> Records:
    return [record for record in records if record.get("increment") == records[-1].get("increment")]


def _build_overview(state: RunState, records: Records, summary: dict[str, Any]) -> dict[str, str]:
    """Return the rows of the table at the top of the page."""
    latest_record = records[-1] if records else state.position.model_dump()
    overview = {
        "model": state.config["model"]["kind"],
        "status": "finished" if summary else "not finished",
        "steps": f"{latest_record['step']:,}",
        "examples": f"{latest_record['examples']:,}",
        "training time": f"{latest_record['train_seconds']:,.1f} s",
    }
    metrics = summary.get("metrics", state.position.best_metrics)
    return overview | {name: f"{value:.4f}" for name, value in metrics.items()}


def _render_page(
    title: str, overview: dict[str, str], sections: dict[str, str], config: dict[str, Any]
) -> str:
    """Assemble the page. `sections` maps each heading to its HTML."""
    title = escape(title)
    rows = "".join(f"<tr><th>{escape(name)}<td>{escape(value)}" for name, value in overview.items())
    body = "".join(
        f"<h2>{heading}</h2><section>{content}</section>"
        for heading, content in sections.items()
        if content
    )
    settings = escape(json.dumps(config, indent=1, ensure_ascii=False))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLESHEET}</style>"
        f"<h1>{title}</h1><table>{rows}</table>{body}"
        f"<details><summary>Settings</summary><pre>{settings}</pre></details>"
    )


def _render_increments_section(increments: list[Increment]) -> Iterator[str]:
    """Show each increment's metrics before it was trained on, and its vocabulary changes."""
    if not increments:
        return

    metric_names = list(
        dict.fromkeys(name for increment in increments for name in increment.metrics)
    )
    for name in metric_names:
        values = [increment.metrics.get(name, math.nan) for increment in increments]
        yield charts.plot_increments(f"{name}, before training", {"": values})

    # A vocabulary that is named after a `data.` setting is not that of an embedding table.
    id_counts = {
        table: changes.ids
        for table, changes in increments[-1].changes.items()
        if not table.startswith("data.")
    }
    tables = _select_largest_tables(id_counts)
    for table in tables:
        series = {
            statistic: [_get_change(increment, table, statistic) for increment in increments]
            for statistic in _PLOTTED_CHANGES
        }
        yield charts.plot_increments(table, series)

    yield _render_increments_table(increments, metric_names, tables)


def _render_increments_table(
    increments: list[Increment], metric_names: list[str], tables: list[str]
) -> str:
    headings = ["", "files", "examples", *metric_names]
    headings += [f"{table}: {statistic}" for table in tables for statistic in _TABULATED_CHANGES]
    rows = [_render_table_row("th", headings)]

    for number, increment in enumerate(increments, 1):
        cells = [str(number), increment.name, f"{increment.examples:,}"]
        for name in metric_names:
            cells.append(f"{increment.metrics[name]:.4f}" if name in increment.metrics else "")
        for table in tables:
            for statistic, format_spec in _TABULATED_CHANGES.items():
                cells.append(format(_get_change(increment, table, statistic), format_spec))
        rows.append(_render_table_row("td", cells))
    return f"<table>{''.join(rows)}</table>"


def _render_table_row(cell_tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{cell_tag}>{escape(cell)}" for cell in cells)


def _get_change(increment: Increment, table: str, statistic: str) -> float:
    """Return a statistic of the increment's changes to `table`, or NaN if it has none."""
    changes = increment.changes.get(table)
    return math.nan if changes is None else changes.model_dump(by_alias=True)[statistic]


def _render_training_section(records: Records, metric_names: list[str]) -> Iterator[str]:
    for name in ["loss", *metric_names, "examples_per_second"]:
        if points := _get_metric_points(records, name):
            yield charts.plot_metric(name, points)

    # The first record includes compilation, which would dominate the scale.
    timed_records = [record for record in records if "data_ms" in record][1:]
    if timed_records:
        epochs = [record["epoch"] for record in timed_records]
        milliseconds = {
            phase: [record[f"{phase}_ms"] for record in timed_records] for phase in _STEP_PHASES
        }
        yield charts.plot_step_times(epochs, milliseconds)


def _render_calibration_section(records: Records, best_step: int | None) -> Iterator[str]:
    best_record = next((record for record in records if record["step"] == best_step), {})
    if curve := best_record.get("calibration_curve"):
        yield charts.plot_calibration(curve)


def _render_balance_section(records: Records, request_counts: list[int]) -> Iterator[str]:
    if len(request_counts) > 1:
        yield charts.plot_row_requests(request_counts)
    elif request_counts:
        yield "<p>One rank held every row.</p>"

    skew_points = _get_metric_points(records, "skew")
    if any(skew > _MIN_VISIBLE_SKEW for _, skew in skew_points):
        yield charts.plot_metric("skew", skew_points)


def _render_vectors_section(run: RunDirectory) -> Iterator[str]:
    """Project the model's default vectors or, if it defines none, its largest tables."""
    with run.open_best_checkpoint(lambda _: None) as checkpoint:
        row_counts = {name: table.layout.size for name, table in checkpoint.manifest.tables.items()}
        has_default_vectors = load_stored_model(run.path).open_vectors(checkpoint) is not None

    for table in [None] if has_default_vectors else _select_largest_tables(row_counts):
        with open_vectors(run.path, table) as vectors:
            if len(vectors) > 2 and vectors.dim > 2:
                yield charts.plot_projection(vectors.table, vectors)


def _select_largest_tables(sizes: dict[str, int]) -> list[str]:
    return sorted(sizes, key=lambda table: sizes[table], reverse=True)[:_MAX_TABLES]


def _get_metric_points(records: Records, name: str) -> charts.Points:
    return [(record["epoch"], record[name]) for record in records if name in record]
