"""The doc's plot: one table of the matrix as bars."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(table, path):
    rows = table["rows"]
    labels = [row[0].replace("`", "") for row in rows]
    colours = ["#d95f02" if label.startswith("Polyak") else "#7a8b99" for label in labels]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(table["columns"]) - 1, sharey=True)
    for column, axes in enumerate(panels, 1):
        times = [row[column] for row in rows]
        edge = 1.5 * sorted(times)[-2]  # so that one slow peer does not flatten the rest
        bars = axes.barh(labels, [min(ms, edge) for ms in times], color=colours)
        texts = [f"{ms:,.{0 if ms >= 10 else 1}f}{' (cut)' * (ms > edge)}" for ms in times]
        axes.bar_label(bars, texts, padding=2, fontsize=8)
        axes.set_title(table["columns"][column], fontsize=10)
        axes.margins(x=0.35)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"{table['columns'][0]}; less is better", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "polyak"}):
        figure.savefig(path, metadata={"Date": None})
