"""The charts of a program: where time goes, the arena, the streams and a roofline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.ticker import EngFormatter, MaxNLocator

from passlab.core.frames import DataFrame
from passlab.planner.arena import lifetimes
from passlab.planner.plan import Plan
from passlab.views.figures import BLUE, GREY, INK, ORANGE, Chart, bar_chart, new_chart
from passlab.views.markup import duration, plural, shortened, size

_MAX_KINDS = 14
_MARKERS = "os^Dv<>p"
_COLOURS = (BLUE, ORANGE, "#14a38b", "#8b6cef", "#dd9420", GREY)


def launch_times(profile: DataFrame) -> tuple[Any, str]:
    """Each launch's microseconds, and whether they are "measured" or "estimated"."""
    if "time_us" in profile and profile.time_us.notna().any():
        return profile.time_us.fillna(0), "measured"
    return profile.floor_us.fillna(0), "estimated"


def time(profile: DataFrame) -> Chart:
    times, origin = launch_times(profile)
    kinds = times.groupby(profile.operators).agg(["sum", "count"])
    kinds = kinds.sort_values("sum", ascending=False).head(_MAX_KINDS)
    rows = [
        (name, us, f"{duration(us / 1e6)}, {plural(n, 'launch')}")
        for name, us, n in kinds.itertuples()
    ]
    return bar_chart(rows, f"{origin} microseconds, summed over the launches of each kind")


def _rectangles(boxes: list[tuple[float, float, float, float]], colour: str) -> PolyCollection:
    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h in boxes]
    return PolyCollection(corners, facecolors=[(colour, 0.3)], edgecolors=colour, linewidths=0.5)


def memory(plans: Sequence[Plan]) -> Chart:
    """A rectangle for each tensor: where it lies in the arena, and for how long."""
    chart, axes = new_chart(3.6)
    start = 0
    for plan in plans:
        spans = lifetimes(plan)
        boxes: list[Any] = [
            (start + first, buffer.offset, last - first + 1, buffer.nbytes)
            for buffer, (first, last) in spans.items()
        ]
        end = start + max((last + 1 for _, last in spans.values()), default=1)
        axes.add_collection(_rectangles(boxes, BLUE))
        bound = plan.memory.lower_bound_bytes
        axes.plot([start, end], [bound, bound], color=INK, linewidth=1, linestyle="--")
        start = end
    arena = max(plan.memory.arena_bytes for plan in plans)
    least = max(plan.memory.lower_bound_bytes for plan in plans)
    axes.set_title(
        f"Arena: {size(arena)}. Dashed, the most live at once: {size(least)}.", loc="left"
    )
    axes.set(xlim=(0, start), ylim=(0, 1.04 * arena or 1), xlabel="phase", ylabel="offset")
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return chart.inked()


def streams(plans: Sequence[Plan]) -> Chart:
    """The steps of a phase do not depend on each other, and its streams run side by side."""
    boxes: list[Any] = []
    start = 0
    for plan in plans:
        places = dict.fromkeys((start + step.phase, step.stream) for step in plan.steps)
        boxes += [(phase, stream - 0.35, 1, 0.7) for phase, stream in places]
        start = max((phase + 1 for phase, _ in places), default=start)
    count = max((step.stream + 1 for plan in plans for step in plan.steps), default=1)
    chart, axes = new_chart(0.8 + 0.35 * count)
    axes.add_collection(_rectangles(boxes, BLUE))
    axes.set_yticks(range(count), [f"stream {number}" for number in range(count)])
    axes.set(xlim=(0, start or 1), ylim=(count - 0.5, -0.5), xlabel="phase")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return chart.inked()


def roofline(profile: DataFrame) -> Chart:
    """Launches that do arithmetic, against the roof of a nominal device of this kind."""
    times, origin = launch_times(profile)
    working = profile.assign(us=times)[(profile.flops > 0) & (profile.bytes > 0) & (times > 0)]
    chart, axes = new_chart(3.8)
    bandwidth, peak = (profile.attrs[f"{what}_per_us"] * 1e6 for what in ("bytes", "flops"))
    intensities = [*(working.flops / working.bytes), peak / bandwidth]
    roof = np.array([min(intensities) / 3, peak / bandwidth, max(intensities) * 3])
    nominal = f"nominal roof: {size(bandwidth)}/s, {EngFormatter('FLOP/s')(peak)}"
    axes.loglog(roof, np.minimum(roof * bandwidth, peak), color=INK, linewidth=1, label=nominal)
    for number, (name, rows) in enumerate(working.groupby("implementation")):
        points = {
            (r.flops / r.bytes, float(f"{r.flops / r.us * 1e6:.2g}")) for r in rows.itertuples()
        }
        x, y = zip(*sorted(points), strict=True)
        look: Any = {
            "marker": _MARKERS[number % len(_MARKERS)],
            "c": _COLOURS[number % len(_COLOURS)],
        }
        axes.scatter(x, y, s=22, alpha=0.7, label=shortened(name, 30), **look)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(EngFormatter("FLOP/s"))
    axes.minorticks_off()
    axes.set(xlabel="FLOPs for each byte read or written", ylabel=f"{origin} speed")
    axes.legend(frameon=False, loc="lower right")
    return chart.inked()


CHARTS: dict[str, Any] = {
    "time": lambda program, inputs=None: time(program.profile(inputs)),
    "memory": lambda program: memory(program.plans),
    "streams": lambda program: streams(program.plans),
    "roofline": lambda program, inputs=None: roofline(program.profile(inputs)),
}
