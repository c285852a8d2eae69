"""The doc's plot: one table of the matrix as bars."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(table, path):
    rows = [row for row in table["rows"] if row[1] is not None]
    labels = [row[0].replace("`", "") for row in rows]
    colours = ["#d95f02" if label.startswith("Polyak") else "#7a8b99" for label in labels]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(table["columns"]) - 1, sharey=True)
    for column, axes in enumerate(panels, 1):
        bars = axes.barh(labels, [row[column] for row in rows], color=colours)
        axes.bar_label(bars, fmt=lambda ms: f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}", padding=2, fontsize=8)
        axes.set_title(table["columns"][column], fontsize=10)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"{table['columns'][0]}; less is better", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "polyak"}):
        figure.savefig(path, metadata={"Date": None})
