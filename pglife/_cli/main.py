"""The entry point of the ``pglife`` command, and its arguments.

A subcommand is imported only when it runs. So ``status`` imports no torch, and answers at once.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from pglife._errors import PglifeError
from pglife._rendezvous.values import clean, parse_duration
from pglife._run import command
from pglife._text import shown
from pglife._version import version


def _duration(text: str) -> float:
    try:
        return parse_duration(clean(text))
    except ValueError as error:
        message = f"{shown(text)} {error}. Write it as 90, 90s, 10m or 1:30:00."
        raise argparse.ArgumentTypeError(message) from None


def _integer(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{shown(text)} is no whole number from {least} up.")
        return int(text)

    return parse


def _add_drill_arguments(drill: argparse.ArgumentParser) -> None:
    drill.add_argument(
        "--fault", choices=("kill", "term"), default="kill", help="the signal (default: kill)"
    )
    drill.add_argument(
        "--rank",
        type=_integer(0),
        help="the rank that gets it (default: the first that trains for kill, and all for term)",
    )
    drill.add_argument(
        "--at",
        type=_integer(1),
        metavar="STEP",
        help="the optimizer step at whose end it comes (default: two thirds of the way)",
    )
    drill.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the job, in which {folder} stands for each run's new folder, as does PGLIFE_FOLDER",
    )


def _drill(parser: argparse.ArgumentParser, arguments: argparse.Namespace, as_json: bool) -> int:
    from pglife._drill import command as drill

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        parser.error("drill needs a command, as in: pglife drill python train.py --out {folder}")
    return drill.run(
        words, kind=arguments.fault, rank=arguments.rank, at=arguments.at, as_json=as_json
    )


def _add_actions(records: argparse.ArgumentParser) -> None:
    """Add the actions of ``pglife records``, whose first word is the stage if it stands alone."""
    actions = records.add_subparsers(dest="action", required=True)
    record_help = "one record, by the name that `pglife status` shows, a prefix of it, or its path"

    def add(name: str, text: str, usage: str) -> argparse.ArgumentParser:
        action = actions.add_parser(
            name, help=text, description=text, usage=f"pglife records {name} {usage}"
        )
        action.set_defaults(parser=action)
        folder_help = "the `resume` folder or URL (default: PGLIFE_FOLDER)"
        action.add_argument("first", nargs="?", metavar="FOLDER", help=folder_help)
        if name == "prune":
            action.set_defaults(second=None)
        else:
            action.add_argument("second", nargs="?", metavar="STAGE", help="the stage's name")
        if name in ("drop", "prune"):
            action.add_argument("--yes", "-y", action="store_true", help="delete without asking")
        return action

    text = "let the next run use or continue the stage's records, whatever has changed"
    accept = add("accept", text, "[FOLDER] STAGE [--record RECORD]")
    accept.add_argument("--record", help=record_help)

    text = "delete the stage's unfinished progress, or else its finished records"
    drop = add("drop", text, "[FOLDER] STAGE [--record RECORD | --after RECORD] [--yes]")
    which = drop.add_mutually_exclusive_group()
    which.add_argument("--record", help=record_help)
    which.add_argument("--after", metavar="RECORD", help="roll back: delete what follows a record")

    add("prune", "delete the records that the newest job has not used", "[FOLDER] [--yes]")

    text = "write a record's state dicts to a file for torch.load"
    usage = "FOLDER STAGE [NAME ...] --output FILE [--record RECORD] [--force]"
    export = add("export", text, usage)
    names_help = "a variable, or `result`; one alone is written bare (default: a dict of all)"
    export.add_argument("names", nargs="*", metavar="NAME", help=names_help)
    export.add_argument("--output", "-o", required=True, metavar="FILE", help="a path or URL")
    export.add_argument("--record", help=f"{record_help} (default: the newest)")
    export.add_argument("--force", action="store_true", help="overwrite FILE")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--json", action="store_true", help="print each report as a line of JSON")
    common.add_argument("--version", action="version", version=f"pglife {version()}")
    parser = argparse.ArgumentParser(
        prog="pglife", description="See inside a torch.distributed job.", parents=[common]
    )
    commands = parser.add_subparsers(dest="command", required=True)

    text = "run a command, and protect the torch.distributed scripts that it starts"
    usage = "pglife run [--folder FOLDER] COMMAND [ARGUMENT ...]"
    run = commands.add_parser("run", help=text, description=text, usage=usage)
    run.add_argument(
        "--folder", help="a path or URL for the job's history (default: PGLIFE_FOLDER)"
    )

    text = "check that a job ends with the same weights after a fault and a restart"
    usage = "pglife drill [--fault kill|term] [--rank RANK] [--at STEP] [--json] COMMAND ..."
    _add_drill_arguments(
        commands.add_parser("drill", help=text, description=text, usage=usage, parents=[common])
    )

    text = "show what each rank of a running job is doing, or a folder's records and past jobs"
    status = commands.add_parser("status", help=text, description=text, parents=[common])
    status.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT|FOLDER|URL",
        help="the job's MASTER_ADDR and MASTER_PORT, or a stage's `resume` folder or URL (default: "
        "your jobs on this host)",
    )
    status.add_argument(
        "--watch", action="store_true", help="refresh until Ctrl-C or the job's end"
    )
    status.add_argument("--stacks", action="store_true", help="add full stacks")

    text = "accept, delete or export the records in a folder"
    _add_actions(commands.add_parser("records", help=text, description=text))

    text = "check that a job would run; start it as the job would be started"
    doctor = commands.add_parser("doctor", help=text, description=text, parents=[common])
    doctor.add_argument(
        "--timeout",
        type=_duration,
        help="how long to wait for the ranks (default: PGLIFE_RENDEZVOUS_TIMEOUT, or 60 s)",
    )
    # A mistake in a subcommand's arguments gets that subcommand's usage.
    for each in commands.choices.values():
        each.set_defaults(parser=each)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows `run` is the user's command, whose options argparse must not see.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return command.run(words[1:])
    arguments, rest = _parser().parse_known_args(words)
    # argparse takes no more names once it has come to an option.
    if hasattr(arguments, "names") and not any(each.startswith("-") for each in rest):
        arguments.names += rest
    elif rest:
        arguments.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    as_json = getattr(arguments, "json", False)
    try:
        if arguments.command == "run":
            return command.run([])
        if arguments.command == "drill":
            return _drill(arguments.parser, arguments, as_json)
        if arguments.command == "records":
            from pglife._cli.records import command as records

            return records.run(arguments)
        if arguments.command == "doctor":
            from pglife._cli import doctor

            return doctor.run(arguments.timeout, as_json=as_json)
        from pglife._cli import status

        return status.run(
            arguments.address, watch=arguments.watch, stacks=arguments.stacks, as_json=as_json
        )
    except PglifeError as error:
        print(f"pglife: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
