"""Draws the comparison of Python libraries, with a panel for each workload."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(workloads, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True)
    for axes, (shape, by_name) in zip(panels, workloads.items(), strict=True):
        times = [one["consumed_median_us"] / 1e3 for one in by_name.values()]
        colours = ["#0b6e99" if name.startswith("tensorferry") else "#b3b3b3" for name in by_name]
        axes.bar_label(axes.barh(list(by_name), times, color=colours), fmt="%.3g", padding=3)
        axes.set(title=shape, xticks=[], xlim=(0, 1.2 * max(times)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Milliseconds until the receiver has read every byte (median)")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
