"""Draws a report's headline rows. It is run by path, with the peers' Python: REPORT.json OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

COLOURS = {"ORT tuned": "#c3c9d1", "OpenVINO": "#7d8794", "Fuseline": "#e8590c"}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    rows = [row for row in report["rows"] if row["maker"]]
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuseline", "font.size": 9})
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for offset, (name, colour) in enumerate(COLOURS.items(), -1):
        ratios = [row["best_ms"]["stock ORT"] / row["best_ms"].get(name, np.nan) for row in rows]
        bars = axes.bar(places + 0.27 * offset, ratios, 0.27, label=name, color=colour)
    axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="#222", linewidth=0.8, linestyle="--", label="stock ORT")
    axes.set_xticks(places, [row["label"] for row in rows], fontsize=8, rotation=35, ha="right")
    axes.set_ylabel("speed, as a multiple of stock ORT's")
    machine = (report["processor"], report["target"], f"{report['threads']} threads")
    axes.set_title(", ".join(filter(None, machine)), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
