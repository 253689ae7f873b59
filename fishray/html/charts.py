"""Small charts as inline SVG. Colours and fonts come from the page's style sheet."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from fishray.errors import format_name_list

SERIES_COLOUR_COUNT = 6  # classes s0 to s5 in style.css
_WIDTH, _HEIGHT = 640, 280
_SQUARE_HEIGHT, _MAX_LINEAR_COUNT, _MAX_DOT_RADIUS = 560, 30, 14
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 14, 46
_BAR_PITCH, _BAR_RIGHT, _MAX_BAR_LABEL_LENGTH, _CHARACTER_WIDTH = 26, 64, 40, 8.5


@dataclass(frozen=True)
class Series:
    """A y value that is None or not finite is omitted and breaks the line. `tooltips` apply to scatter points."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float | None]
    tooltips: Sequence[str] = ()

    def iter_points(self) -> Iterator[tuple[int, float, float]]:
        for index, (x, y) in enumerate(zip(self.xs, self.ys, strict=True)):
            if y is not None and math.isfinite(x) and math.isfinite(y):
                yield index, x, y


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    start_px: float
    end_px: float
    power: float = 1

    def __call__(self, value: float) -> float:
        fraction = ((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])) ** self.power
        return round(self.start_px + fraction * (self.end_px - self.start_px), 1)


def draw_line_chart(series: Sequence[Series], x_label: str, y_label: str, *, from_zero: bool = False) -> Markup:
    return _draw_xy_chart(series, x_label, y_label, from_zero, _draw_line)


def draw_scatter_chart(series: Sequence[Series], x_label: str, y_label: str, *, from_zero: bool = False) -> Markup:
    return _draw_xy_chart(series, x_label, y_label, from_zero, _draw_dots)


def draw_agreement_chart(
    xs: Sequence[int], ys: Sequence[int], names: Sequence[str], x_label: str, y_label: str
) -> Markup:
    """Plot counts against counts with the line of equality. A dot's size grows with the pairs that it stands for.

    The axes have a square-root scale if a few large counts would otherwise crowd the rest into a corner.
    """
    high, names_by_point = max([1, *xs, *ys]), dict[tuple[int, int], list[str]]()
    for name, point in zip(names, zip(xs, ys, strict=True), strict=True):
        names_by_point.setdefault(point, []).append(name)
    ticks, power = compute_ticks(0, high, min_step=1), 1.0
    if high > _MAX_LINEAR_COUNT:
        steps = (factor * 10**exponent for exponent in range(10) for factor in (1, 2, 5))
        ticks, power = [0, *(step for step in steps if ticks[-1] / 150 <= step <= ticks[-1] / 1.5), ticks[-1]], 0.5
    x, y = _Axis(ticks, _LEFT, _WIDTH - _RIGHT, power), _Axis(ticks, _SQUARE_HEIGHT - _BOTTOM, _TOP, power)
    parts = [*_draw_axes(x, y, x_label, y_label)]
    parts.append(Markup('<path class="equality" d="M{} {}L{} {}"/>').format(x.start_px, y.start_px, x.end_px, y.end_px))
    dot = Markup('<circle class="dot s0" cx="{}" cy="{}" r="{:.1f}"><title>{}, {}: {}</title></circle>')
    for point, members in names_by_point.items():
        radius = min(_MAX_DOT_RADIUS, 4 * len(members) ** 0.3)
        parts.append(dot.format(x(point[0]), y(point[1]), radius, *point, format_name_list(members)))
    return _wrap_svg(f"{y_label} against {x_label}", _SQUARE_HEIGHT, parts)


def draw_bar_chart(labels: Sequence[str], values: Sequence[float], title: str, *, decimals: int = 0) -> Markup:
    """Draw horizontal bars from zero, each with its label and value."""
    left = 20 + _CHARACTER_WIDTH * min(max(map(len, labels), default=0), _MAX_BAR_LABEL_LENGTH)
    x = _Axis([min([0, *values]), max([0, *values]) or 1], left, _WIDTH - _BAR_RIGHT)
    bars = (_draw_bar(row, *bar, x, decimals) for row, bar in enumerate(zip(labels, values, strict=True)))
    return _wrap_svg(title, _BAR_PITCH * len(labels), bars)


def draw_sparkline(series: Series) -> Markup:
    """Draw a line chart without axes, as high as a line of text, with y starting at zero."""
    max_y = max((y for _, _, y in series.iter_points()), default=0)
    x, y = _Axis([0, max(series.xs, default=0) or 1], 2, 118), _Axis([0, max_y or 1], 24, 2)
    template = Markup('<svg class="chart spark s0" viewBox="0 0 120 26" aria-hidden="true">{}</svg>')
    return template.format(_draw_line(series, x, y))


def compute_ticks(low: float, high: float, max_intervals: int = 6, min_step: float = 0) -> list[float]:
    """Return ticks that enclose `[low, high]`, spaced by 1, 2 or 5 times a power of ten."""
    if math.isclose(low, high):
        high = low + max(abs(low) / 10, 1)
    power = 10 ** math.floor(math.log10((high - low) / max_intervals))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * max_intervals >= high - low)
    step = max(step, min_step)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _draw_xy_chart(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    from_zero: bool,
    draw: Callable[[Series, _Axis, _Axis], Markup],
) -> Markup:
    _, xs, ys = zip(*([point for item in series for point in item.iter_points()] or [(0, 0, 0)]), strict=True)
    x = _Axis(compute_ticks(min(xs), max(xs), max_intervals=8), _LEFT, _WIDTH - _RIGHT)
    min_step = 1 if all(isinstance(value, int) for value in ys) else 0  # integer data gets integer ticks
    y_ticks = compute_ticks(min(*ys, 0) if from_zero else min(ys), max(ys), min_step=min_step)
    y = _Axis(y_ticks, _HEIGHT - _BOTTOM, _TOP)
    group = Markup('<g class="s{}">{}</g>')
    groups = [group.format(index % SERIES_COLOUR_COUNT, draw(item, x, y)) for index, item in enumerate(series)]
    svg = _wrap_svg(f"{y_label} against {x_label}", _HEIGHT, [*_draw_axes(x, y, x_label, y_label), *groups])
    return svg + _draw_legend(series)


def _draw_axes(x: _Axis, y: _Axis, x_label: str, y_label: str) -> Iterator[Markup]:
    for tick in y.ticks:
        yield Markup('<path class="grid" d="M{} {}H{}"/>').format(_LEFT, y(tick), x.end_px)
        yield _draw_text(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end")
    for tick in x.ticks:
        yield _draw_text(x(tick), y.start_px + 18, f"{tick:,g}", "middle")
    yield _draw_text((_LEFT + x.end_px) / 2, y.start_px + _BOTTOM - 6, x_label, "middle")
    y_title = _draw_text(-(y.start_px + _TOP) / 2, 13, y_label, "middle")
    yield Markup('<g transform="rotate(-90)">{}</g>').format(y_title)


def _draw_line(series: Series, x: _Axis, y: _Axis) -> Markup:
    """Start each run with a zero-length segment, so that an isolated point is visible."""
    commands, previous = [], -2
    for index, x_value, value in series.iter_points():
        commands.append(f"L{x(x_value)} {y(value)}" if index == previous + 1 else f"M{x(x_value)} {y(value)}h0")
        previous = index
    return Markup('<path class="line" d="{}"/>').format("".join(commands))


def _draw_dots(series: Series, x: _Axis, y: _Axis) -> Markup:
    dot = Markup('<circle class="dot" cx="{}" cy="{}" r="3.5"><title>{}</title></circle>')
    return Markup().join(
        dot.format(x(x_value), y(value), series.tooltips[index] if series.tooltips else f"{x_value:g}, {value:g}")
        for index, x_value, value in series.iter_points()
    )


def _draw_bar(row: int, label: str, value: float, x: _Axis, decimals: int) -> Markup:
    top, (left, right) = row * _BAR_PITCH, sorted((x(0), x(value)))
    short_label = label if len(label) <= _MAX_BAR_LABEL_LENGTH else label[: _MAX_BAR_LABEL_LENGTH - 1] + "…"
    rectangle = Markup('<rect class="bar" x="{}" y="{}" width="{:.1f}" height="16" rx="3"/>')
    content = rectangle.format(left, top + 5, right - left) + _draw_text(x.start_px - 10, top + 17, short_label, "end")
    content += _draw_text(right + 8, top + 17, f"{value:,.{decimals}f}")
    return Markup('<g class="s0"><title>{}</title>{}</g>').format(label, content)


def _draw_legend(series: Sequence[Series]) -> Markup:
    if len(series) < 2:
        return Markup()
    entry = Markup('<span class="s{}">{}</span>')
    entries = (entry.format(index % SERIES_COLOUR_COUNT, item.name) for index, item in enumerate(series))
    return Markup('<p class="legend">{}</p>').format(Markup().join(entries))


def _draw_text(x: float, y: float, text: str, anchor: str = "start") -> Markup:
    return Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>').format(x, y, anchor, text)


def _wrap_svg(title: str, height: int, parts: Iterable[Markup]) -> Markup:
    template = Markup('<svg class="chart" viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>')
    return template.format(_WIDTH, height, title, Markup().join(parts))
