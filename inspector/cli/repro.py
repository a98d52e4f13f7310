"""Write a pytest case of one output for its kernel's author. It needs only torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.cli import options
from inspector.exceptions import InspectorError, warn
from inspector.formats.writing import write_new


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_output_choice(parser)
    parser.add_argument("-o", "--folder", type=Path, default=Path("repro"), help="where to write it (default: repro)")
    options.add_policy(parser)


def run(arguments: Namespace) -> int:
    from inspector.analysis.closeup import hear
    from inspector.views.repro import repro_files

    dump = options.open_dump(arguments)
    evidence, key = options.chosen_output(dump, arguments)
    judgement, heard = hear(evidence, dump._replayers(**options.policy(arguments))[0], key)
    if heard is None:
        reason = judgement.rulings[key].reason if key in judgement.rulings else "not reached by the reference"
        raise InspectorError(f"{arguments.node} has no reference in this run: {reason}; diagnose says what helps")
    scene, verdict = heard
    if not verdict.faulty:
        warn(f"{scene.node.name} is not faulty in run {evidence.run.number}, so its test passes")
    print(*write_new(arguments.folder, repro_files(scene, verdict)), sep="\n")
    return options.OK
