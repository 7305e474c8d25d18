"""A comparison as one HTML file, with no script and nothing to fetch."""

import base64
import io
from importlib import resources
from pathlib import PurePath

import jinja2
from PIL.Image import Image

from ...runtime.errors import counted
from .charts import curve_charts, histogram_charts, histogram_range, network_chart
from .findings import Findings
from .summary import (
    crop_note,
    describe_estimate,
    describe_speed,
    keep_float_advice,
    spell_db,
    time_title,
)


def render_page(result: Findings) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "db": spell_db,
        "percent": lambda share, digits=1: f"{share:.{digits}%}",
        "number": lambda value: f"{value:.4g}",
        "file_name": lambda path: PurePath(path).name,
        "data_url": _data_url,
        "jpeg": _jpeg,
        "counted": counted,
        "crop_note": crop_note,
    }
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    layers = result.analysis.layers if result.analysis else []
    page = environment.from_string(template).render(
        result=result,
        analysis=result.analysis,
        advice=result.analysis and keep_float_advice(result.analysis),
        speed=result.speed and [describe_speed(result.speed), *describe_estimate(result.speed)],
        time_title=time_title(result.engine),
        curve_charts=len(result.curve) > 1 and list(curve_charts(result.curve)),
        numbered=list(enumerate(layers, start=1)),
        network_chart=layers and network_chart(layers),
        histograms=list(histogram_charts(layers)),
        histogram_range=histogram_range,
        examples=[(example, result.draw(example.position)) for example in result.worst],
    )
    # A file's name may hold bytes that are not text.
    return page.encode(errors="replace").decode()


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _jpeg(picture: Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()
