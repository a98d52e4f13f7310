"""Write one self-contained page: verdict, errors, times and quantization, as far as the files go."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.cli import options
from inspector.render.text import printable


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, default=Path("report.html"), help="(default: report.html)"
    )
    parser.add_argument(
        "--baseline", metavar="PATH", help="an earlier dump, or a folder with one, to show the diff from"
    )
    parser.add_argument("--run", metavar="N", type=int, help="the run to show up close (default: the worst culprit's)")
    parser.add_argument("--skip-quantization", action="store_true", help="it takes a replay for each quantizer")
    options.add_float_model(parser)
    options.add_policy(parser)
    options.add_limits(parser, config=False)


def run(arguments: Namespace) -> int:
    from inspector.reporting import report

    settings = options.policy(arguments) | options.limits(arguments)
    dump = options.open_dump(arguments)
    baseline = options.open_baseline(arguments) if arguments.baseline else None
    chosen = {
        "run": arguments.run,
        "quantization": not arguments.skip_quantization,
        "float_model": arguments.float_model,
    }
    report(dump, baseline=baseline, **chosen, **settings).save(arguments.output)
    print(printable(arguments.output))
    return options.OK
