"""Draws the race from the JSON on stdin. It runs in the peer's environment, which has matplotlib."""

import json
import sys

import matplotlib.pyplot as plt

COLOURS = {"floor": "#9aa3ad", "perdure": "#1f7a5c", "peer": "#c9a66b"}

panels = json.load(sys.stdin)
figure, axes = plt.subplots(1, len(panels), figsize=(11, 2.2), layout="constrained")
for axis, (title, values) in zip(axes, panels.items(), strict=True):
    bars = axis.barh(list(values), list(values.values()), color=[COLOURS[name] for name in values])
    axis.bar_label(bars, fmt=lambda value: f"{value:.0f}" if value >= 100 else f"{value:.3g}", padding=3)
    axis.set_title(title, fontsize=10, loc="left")
    axis.set(xticks=[], xlim=(0, max(values.values()) * 1.2))
    axis.invert_yaxis()
    axis.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(sys.argv[1], dpi=130)
