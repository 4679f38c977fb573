"""The entry point of the ``pglife`` command, and its arguments.

A subcommand is imported only when it runs. So ``status`` imports no torch, and answers at once.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from pglife._cli.version import version
from pglife._errors import PglifeError
from pglife._rendezvous.values import clean, parse_duration
from pglife._run import command
from pglife._text import shown


def _duration(text: str) -> float:
    try:
        return parse_duration(clean(text))
    except ValueError as error:
        message = f"{shown(text)} {error}. Write it as 90, 90s, 10m or 1:30:00."
        raise argparse.ArgumentTypeError(message) from None


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--json", action="store_true", help="print JSON, one line for each report")
    common.add_argument("--version", action="version", version=f"pglife {version()}")
    parser = argparse.ArgumentParser(
        prog="pglife", description="See inside a torch.distributed job.", parents=[common]
    )
    commands = parser.add_subparsers(dest="command", required=True)

    text = "run a command, and protect the torch.distributed scripts that it starts"
    usage = "pglife run COMMAND [ARGUMENT ...]"
    commands.add_parser("run", help=text, description=text, usage=usage)

    text = "show what each rank of a running job is doing, or the records in a folder"
    status = commands.add_parser("status", help=text, description=text, parents=[common])
    status.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT|FOLDER",
        help="the job's MASTER_ADDR and MASTER_PORT, or a stage's `resume` folder (default: your "
        "jobs on this host)",
    )
    status.add_argument(
        "--watch", action="store_true", help="refresh until Ctrl-C or the job's end"
    )
    status.add_argument("--stacks", action="store_true", help="add full stacks")

    text = "settle a stage whose inputs have changed since its record was written"
    records = commands.add_parser("records", help=text, description=text)
    actions = records.add_subparsers(dest="action", required=True)
    for name, text in (
        ("accept", "let the next run use the stage's record, whatever has changed"),
        ("drop", "delete the stage's unfinished progress, or else its finished records"),
    ):
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("folder", metavar="FOLDER", help="the stage's `resume` folder")
        action.add_argument("stage", metavar="STAGE", help="the stage's name")
        if name == "drop":
            action.add_argument("--yes", "-y", action="store_true", help="delete without asking")

    text = "check that a job would run; start it as the job would be started"
    doctor = commands.add_parser("doctor", help=text, description=text, parents=[common])
    doctor.add_argument(
        "--timeout",
        type=_duration,
        help="how long to wait for the ranks (default: PGLIFE_RENDEZVOUS_TIMEOUT, or 60 s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows `run` is the user's command, whose options argparse must not see.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return command.run(words[1:])
    arguments = _parser().parse_args(words)
    as_json = getattr(arguments, "json", False)
    try:
        if arguments.command == "run":
            return command.run([])
        if arguments.command == "records":
            from pglife._cli import records_command

            is_confirmed = getattr(arguments, "yes", False)
            return records_command.run(
                arguments.action, arguments.folder, arguments.stage, is_confirmed=is_confirmed
            )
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
