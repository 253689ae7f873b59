"""Render a template from `templates/` as a self-contained HTML page."""

import base64
import functools
import re

import jinja2

from fishray.video.decode import Pixels
from fishray.video.encode import encode_image

MISSING = "–"


def format_number(value: float | None, decimals: int = 0, sign: str = "") -> str:
    return MISSING if value is None else f"{value:{sign}z,.{decimals}f}"


def format_percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.0%}"


def format_interval(low: float | None, high: float | None, sign: str = "") -> str:
    return MISSING if low is None else f"{format_number(low, 2, sign)} to {format_number(high, 2, sign)}"


def format_timestamp(seconds: float | None, decimals: int = 0) -> str:
    """Format `seconds` as 4:07 or 1:04:07."""
    if seconds is None:
        return MISSING
    minutes, remainder = divmod(round(abs(seconds), decimals), 60)
    hours, minutes = divmod(int(minutes), 60)
    prefix = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{'-' if seconds < 0 else ''}{prefix}:{remainder:0{2 + bool(decimals) + decimals}.{decimals}f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_setting(value: object) -> str:
    """Format a stored setting. A SHA-256 digest is abbreviated."""
    if isinstance(value, list):
        return ", ".join(map(format_setting, value))
    return "unset" if value is None else re.sub(r"^([0-9a-f]{12})[0-9a-f]{52}$", r"\1", str(value))


def render_page(template: str, **values: object) -> str:
    """Render `template` with autoescaping. An undefined variable or attribute raises `jinja2.UndefinedError`."""
    return _get_environment().get_template(template).render(**values)


def encode_data_url(pixels: Pixels, quality: int) -> str:
    """Encode `pixels` as a WebP `data:` URL."""
    return f"data:image/webp;base64,{base64.b64encode(encode_image(pixels, 'webp', quality)).decode()}"


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fishray.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number,
        interval=format_interval,
        percent=format_percent,
        timestamp=format_timestamp,
        duration=format_duration,
        setting=format_setting,
    )
    return environment
