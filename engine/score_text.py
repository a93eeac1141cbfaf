"""score.py's figures as text. Each function takes what --json would print."""

from collections.abc import Sequence
from typing import Any

from plaincap.metrics.clinical import HEADLINE

from .console import printable

Figures = dict[str, Any]
UNDEFINED = "-"


def as_text(result: Figures, metrics: list[str]) -> str:
    """A table of the items if there is one, a line for each of the captions' `metrics`, then the clinical figures."""
    blocks = []
    if "items" in result:
        blocks.append(_items(result, metrics))
    if metrics:
        blocks.append(_figures(result, metrics))
    if "classes" in result:
        defined = [name for name in HEADLINE if result[name] is not None]
        blocks += [_figures(result, defined), _classes(result), _confusion(result)]
    if "statements" in result:
        blocks.append(truth_lines(result))
    if "by_group" in result:
        blocks.append(_table("group", result["by_group"]))
    return "\n\n".join("\n".join(lines) for lines in blocks)


def truth_lines(result: Figures) -> list[str]:
    """The shares of captions with nothing false, and the table of `statements`."""
    lines = [f"{name:<16}  {_number(result[name])}" for name in ("nothing_false", "ok_nothing_false")]
    return lines + _table("statements", result["statements"])


def _table(title: str, rows: dict[str, Figures]) -> list[str]:
    lines = [[title, *next(iter(rows.values()), {})]]
    for name, row in rows.items():
        lines.append(
            [printable(name), *(str(cell) if isinstance(cell, int) else _number(cell) for cell in row.values())]
        )
    return _aligned(lines)


def _number(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return UNDEFINED
    if interval is None:
        return f"{value:.4f}"
    low, high = interval
    return f"{value:.4f}  [{low:.4f}, {high:.4f}]"


def _items(result: Figures, metrics: list[str]) -> list[str]:
    columns = [*metrics, "head_accuracy"] if "classes" in result else metrics
    lines = ["\t".join(["id", *columns])]
    for key, scores in result["items"].items():
        cells = [_number(scores.get(name)) for name in columns]
        lines.append("\t".join([printable(key), *cells]))
    return lines


def _figures(result: Figures, names: list[str]) -> list[str]:
    intervals = result.get("intervals", {})
    width = max(len(name) for name in names)
    lines = []
    for name in names:
        line = f"{name:<{width}}  {_number(result[name], intervals.get(name))}"
        if name in result.get("comparison", {}):
            comparison = result["comparison"][name]
            low, high = comparison["interval"]
            line += f"  other {comparison['other']:.4f}"
            line += f"  difference {comparison['difference']:+.4f} [{low:+.4f}, {high:+.4f}]"
            line += f"  p {comparison['p']:.3f}"
        lines.append(line)
    return lines


def _classes(result: Figures) -> list[str]:
    rows = [["subtype", "slides", "sensitivity", "specificity"]]
    for subtype, scores in result["classes"].items():
        sensitivity = _number(scores["sensitivity"], scores.get("sensitivity_interval"))
        specificity = _number(scores["specificity"], scores.get("specificity_interval"))
        rows.append([printable(subtype), str(scores["slides"]), sensitivity, specificity])
    return _aligned(rows)


def _confusion(result: Figures) -> list[str]:
    """Columns go by number, since subtypes have long names."""
    labels = result["confusion"]["labels"]
    rows = [["true \\ predicted", *(str(i + 1) for i in range(len(labels)))]]
    for i, counts in enumerate(result["confusion"]["counts"]):
        rows.append([f"{i + 1}. {printable(labels[i])}", *(str(count) for count in counts)])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    """Names on the left, and figures on the right."""
    widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
    lines = []
    for name, *cells in rows:
        figures = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *figures]))
    return lines
