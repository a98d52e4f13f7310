"""Draw a column of the error table or of the profile as bars."""

import io
from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.analysis.profile import TIMES
from inspector.cli import options
from inspector.exceptions import InspectorError
from inspector.formats.writing import write_whole

_OF_PROFILE = (*TIMES, "share", "count")
_PICTURES = (".png", ".svg", ".pdf")


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument(
        "--metric",
        choices=(*options.ERROR_COLUMNS, *_OF_PROFILE),
        metavar="COLUMN",
        help="such as rel_l2, introduced, snr_db or self_time (default: rel_l2, or self_time without tensors)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help=f"{', '.join(_PICTURES)} (default: METRIC.png)"
    )
    options.add_run(parser)
    options.add_grouping(parser)
    options.add_unit(parser)
    options.add_policy(parser)
    parser.set_defaults(run=None, by=None)


def run(arguments: Namespace) -> int:
    from inspector.views.bars import bars

    dump = options.open_dump(arguments)
    metric = arguments.metric or ("rel_l2" if dump._files["record"] and dump._files["buffer"] else "self_time")
    output = arguments.output or Path(f"{metric}.png")
    if output.suffix.lower() not in _PICTURES:
        raise InspectorError(f"{output}: not a kind of picture that we write; end its name in {', '.join(_PICTURES)}")
    if metric in _OF_PROFILE:
        stray, frame = arguments.run, dump.profile(by=arguments.by or "op", unit=arguments.unit)
    else:
        stray, frame = arguments.by or arguments.unit, dump.errors(arguments.run or 0, **options.policy(arguments))
    if stray is not None:
        raise InspectorError(f"an option does not apply to {metric}; --by and --unit are for times, --run for errors")
    picture = io.BytesIO()
    bars(frame, metric).savefig(picture, format=output.suffix[1:].lower())
    write_whole(output, picture.getvalue(), spare=dump._files.values())
    print(output)
    return options.OK
