"""The charts of the report. Each `plot_` function returns an inline SVG element."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..arrays import l2_normalize
from ..export.matrix import KeyedMatrix

Points = Sequence[tuple[float, float]]

_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # keys remain text, which the browser renders and can search
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

# Width and height, in inches.
_SMALL_FIGURE = 3.3, 2.3
_MEDIUM_FIGURE = 4.4, 3.3
_LARGE_FIGURE = 10, 6.5

_MAX_TITLE_CHARS = 60
_MAX_LABEL_CHARS = 24
_MAX_MARKED_POINTS = 24
_MAX_PROJECTED_KEYS = 1000
_LABEL_GRID = 14, 36  # the columns and rows of a projection, with room for one label per cell


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the Matplotlib settings under which the `plot_` functions must be called."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # A glyph that Matplotlib's fonts lack is harmless, since the browser renders the text.
        warnings.filterwarnings("ignore", "Glyph")
        yield


def plot_metric(name: str, points: Points) -> str:
    """Plot the (epoch, value) `points` of one key of metrics.jsonl."""
    axes = _create_axes(name.replace("_", " "), "epoch")
    epochs, values = zip(*points, strict=True)
    axes.plot(epochs, values, marker="." if len(points) <= _MAX_MARKED_POINTS else None)
    if name == "examples_per_second":
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(EngFormatter())
    return _render_svg(axes)


def plot_step_times(epochs: Sequence[float], milliseconds: Mapping[str, Sequence[float]]) -> str:
    """Plot the time per step as stacked areas. `milliseconds` has one series per phase."""
    axes = _create_axes("milliseconds a step", "epoch")
    axes.stackplot(epochs, *milliseconds.values(), labels=list(milliseconds))
    return _render_svg(axes)


def plot_increments(title: str, series: Mapping[str, Sequence[float]]) -> str:
    """Plot `series`, which maps each legend label to one value per increment."""
    axes = _create_axes(title, "increment")
    for label, values in series.items():
        axes.plot(range(1, len(values) + 1), values, marker=".", label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_svg(axes)


def plot_calibration(curve: Points) -> str:
    """Plot (predicted probability, observed rate) points against the diagonal."""
    axes = _create_axes("observed rate", "predicted probability", _MEDIUM_FIGURE)
    probabilities, rates = zip(*curve, strict=True)
    axes.plot(probabilities, rates, marker="o", label="validation rows")
    diagonal_point = probabilities[0], probabilities[0]
    axes.axline(diagonal_point, slope=1, color="gray", linestyle=":", label="perfect")
    return _render_svg(axes)


def plot_row_requests(request_counts: Sequence[int]) -> str:
    """Plot the number of embedding rows that each rank served."""
    axes = _create_axes("rows served", "rank")
    axes.bar(range(len(request_counts)), request_counts)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(EngFormatter())
    return _render_svg(axes)


def plot_projection(table: str, vectors: KeyedMatrix) -> str:
    """Plot the first keys' unit vectors along their first two principal components."""
    ids = vectors.filter_occupied_ids(np.arange(min(len(vectors), _MAX_PROJECTED_KEYS)))
    unit_vectors = l2_normalize(vectors.read_vectors(ids))
    centered = unit_vectors - unit_vectors.mean(axis=0)
    components = np.linalg.svd(centered, full_matrices=False).Vh[:2]
    points = centered @ components.T

    title = f"{table}: the first {len(ids):,} keys, by principal components"
    axes = _create_axes(title, "", _LARGE_FIGURE)
    axes.scatter(points[:, 0], points[:, 1], s=5, alpha=0.35, linewidths=0)
    labeled_indices = _select_labeled_points(points)
    keys = vectors.get_keys(ids[labeled_indices]).to_pylist()
    for key, (x, y) in zip(keys, points[labeled_indices], strict=True):
        label = _format_label(key, _MAX_LABEL_CHARS)
        axes.text(x, y, label, fontsize=8, ha="center", va="bottom", in_layout=False)
    axes.set_axis_off()
    return _render_svg(axes)


def _select_labeled_points(points: np.ndarray) -> list[int]:
    """Greedily select the indices of `points`, of shape [n, 2], whose labels do not overlap."""
    extent = np.ptp(points, axis=0).clip(min=1e-9)
    grid_points = (points - points.min(axis=0)) / extent * _LABEL_GRID
    selected: list[int] = []
    for index, point in enumerate(grid_points):
        is_overlapping = (np.abs(grid_points[selected] - point) < 1).all(axis=1)
        if not is_overlapping.any():
            selected.append(index)
    return selected


def _create_axes(title: str, x_label: str, size: tuple[float, float] = _SMALL_FIGURE) -> Axes:
    figure = Figure(size, layout="constrained")
    return figure.add_subplot(title=_format_label(title, _MAX_TITLE_CHARS), xlabel=x_label)


def _render_svg(axes: Axes) -> str:
    """Add a legend if anything is labeled, and return the figure without its XML prolog."""
    legend_handles, _ = axes.get_legend_handles_labels()
    if legend_handles:
        axes.legend()

    figure = axes.figure
    assert isinstance(figure, Figure)
    buffer = io.StringIO()
    omitted_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer, format="svg", metadata=omitted_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _format_label(text: str, max_chars: int) -> str:
    """Escape unprintable characters, and truncate the text with an ellipsis."""
    if not text.isprintable():
        text = repr(text)
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"
