"""One chart: how much faster each route is than the hand-written fix."""

import matplotlib

matplotlib.use("Agg")
from matplotlib import pyplot  # noqa: E402


def draw(rows, title, path):
    figure, axes = pyplot.subplots(figsize=(8, 5.2), layout="constrained")
    for shift, route in ((-0.2, "CPU route"), (0.2, 'prefer="gpu"')):
        chosen = [row for row in rows if row[2] == f"by hand / {route}" and "mean" not in row[1]]
        low, middle, high = zip(*(row[3] for row in chosen))
        places = [place + shift for place in range(len(chosen))]
        errors = [[m - a for m, a in zip(middle, low)], [b - m for m, b in zip(middle, high)]]
        axes.barh(places, [m - 1 for m in middle], 0.38, left=1, xerr=errors, label=route)
        for place, value, end in zip(places, middle, high):
            axes.text(max(end, 1) * 1.05, place, f"{value:.1f}", va="center", fontsize=8)
    axes.set_yticks(range(len(chosen)), [row[1] for row in chosen])
    axes.set(xscale="log", xlabel="times faster than the hand-written .cpu() fix", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
