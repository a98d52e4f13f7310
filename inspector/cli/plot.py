"""Draw errors, times or the impact of quantizers as bars, or another picture of a dump."""

import io
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from inspector.cli import options
from inspector.dump import Dump, session_of
from inspector.exceptions import InspectorError
from inspector.io.writing import write_whole
from inspector.profiling.profile import TIMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_PROFILE = (*TIMES, "share", "count")
_VIEWS = ("timeline", "breakdown", "tokens", "memory", "suggestions", "headroom")
_PICTURES = (".png", ".svg", ".pdf")


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--histogram", metavar="NODE", help="a quantizer's input against its range; or name its layer")
    what.add_argument(
        "--metric",
        choices=(*options.ERROR_COLUMNS, *_OF_PROFILE, "impact", *_VIEWS),
        metavar="COLUMN",
        help=f"such as rel_l2, introduced, self_time or impact; or {', '.join(_VIEWS)} (default: rel_l2 or self_time)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help=f"{', '.join(_PICTURES)} (default: METRIC.png)"
    )
    options.add_run(parser)
    options.add_grouping(parser)
    options.add_unit(parser)
    options.add_reference(parser)
    options.add_policy(parser)
    parser.set_defaults(run=None, by=None)


def run(arguments: Namespace) -> int:
    dump = options.open_dump(arguments)
    recording = session_of(dump).recording
    default = "rel_l2" if recording.has_graph and recording.has_tensors else "self_time"
    metric = "histogram" if arguments.histogram else arguments.metric or default
    output = arguments.output or Path(f"{metric}.png")
    if output.suffix.lower() not in _PICTURES:
        raise InspectorError(f"{output}: not a kind of picture that we write; end its name in {', '.join(_PICTURES)}")
    applying: tuple[str, ...] = (
        ("by", "unit") if metric in _OF_PROFILE else ("run",) if metric in options.ERROR_COLUMNS else ()
    )
    applying = {"timeline": ("run", "unit"), "breakdown": ("unit",)}.get(metric, applying)
    for name in ("by", "unit", "run"):
        if getattr(arguments, name) is not None and name not in applying:
            raise InspectorError(
                f"--{name} does not apply to {metric}; --by and --unit are for times, --run for errors"
            )
    write_whole(output, _picture(dump, metric, arguments, output.suffix[1:].lower()), spare=recording.files.values())
    print(output)
    return options.OK


def _picture(dump: Dump, metric: str, arguments: Namespace, form: str) -> bytes:
    from matplotlib import pyplot

    pyplot.switch_backend("agg")  # it needs no display
    figure, picture = _figure(dump, metric, arguments), io.BytesIO()
    figure.savefig(picture, format=form)
    pyplot.close(figure)
    return picture.getvalue()


def _figure(dump: Dump, metric: str, arguments: Namespace) -> "Figure":
    from inspector import plot

    if metric == "histogram":
        return plot.histogram(dump, arguments.histogram, float_model=arguments.float_model)
    if metric == "timeline":
        return plot.timeline(dump, arguments.run or 0, unit=arguments.unit)
    if metric == "breakdown":
        return plot.breakdown(dump.profile(unit=arguments.unit))
    if metric == "tokens":
        return plot.tokens(dump, **options.reference(arguments))
    if metric == "memory":
        return plot.memory(dump, arguments.method if isinstance(arguments.method, str) else None)
    if metric == "suggestions":
        return plot.suggestions(dump.suggest_quantization(float_model=arguments.float_model))
    if metric == "headroom":
        return plot.headroom(dump.headroom())
    if metric == "impact":
        return plot.impact(dump.quantization(float_model=arguments.float_model))
    if metric in _OF_PROFILE:
        return plot.bars(dump.profile(by=arguments.by or "op", unit=arguments.unit), metric)
    return plot.bars(
        dump.errors(arguments.run or 0, **options.reference(arguments), **options.policy(arguments)), metric
    )
