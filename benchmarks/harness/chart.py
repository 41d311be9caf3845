"""Draws results."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.measure import Result
from benchmarks.harness.report import hardware
from benchmarks.harness.workload import EAGER, FASTEST

BAR_HEIGHT = 0.38


def draw(results: Sequence[Result], path: Path) -> None:
    """Two bars for each workload: the speed-up over eager, and over its fastest peer."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.45 * len(results)), layout="constrained")
    axes = figure.subplots()
    series = ((EAGER, "over eager torch", "#9db4cf", -0.5), (FASTEST, "over the fastest peer", "#1f4e85", 0.5))
    for key, legend, colour, offset in series:
        peers = {row: peer for row, result in enumerate(results) if (peer := result.resolve(key))}
        speedups = {row: results[row].speedup(peer) for row, peer in peers.items()}
        positions = [row + offset * BAR_HEIGHT for row in peers]
        bars = axes.barh(positions, list(speedups.values()), BAR_HEIGHT, color=colour, label=legend)
        labels = [f"{speedups[row]:.1f}x" + (f" {peer}" if key == FASTEST else "") for row, peer in peers.items()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.workload.name for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.set_xlabel("speed-up of fusedops")
    axes.set_title(hardware(results[0].workload.device), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path)
