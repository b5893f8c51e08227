"""The arguments of each command."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from ckptlab.api.options import ALLOW, DEGREES, REPORT_OPTIONS, RESHAPE_OPTIONS, SAMPLE_OPTION, WRITE_OPTIONS
from ckptlab.basics.options import Option, literal
from ckptlab.cli import commands
from ckptlab.errors import CkptlabError
from ckptlab.pipeline.merge import merge_options


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CkptlabError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A flag whose number may be left out, such as --sample, does not take a path that follows it."""
        bare = {flag for action in self._actions if action.nargs == "?" for flag in action.option_strings}
        words = list(sys.argv[1:] if args is None else args)
        for at, (word, following) in enumerate(itertools.pairwise(words)):
            if word in bare and isinstance(literal(following), str):
                words[at] = f"{word}=true"
        return super().parse_known_args(words, namespace)


def _add_options(verb: Parser, options: Iterable[Option]) -> None:
    """Add a flag for each option that can be typed."""
    for option in (one for one in options if one.flag or one.kind.widget):
        kind, text = option.kind, option.help.replace("`", "").replace("%", "%%")
        how: dict[str, Any] = {"type": kind.parse if kind.widget not in ("words", None) else str}
        if kind.widget == "flag":
            how = {"action": "store_false" if option.default else "store_true"}
            text = f"Do not {text[0].lower()}{text[1:]}" if option.default else text
        how |= {"metavar": "|".join(map(str, kind.choices))} if kind.choices else kind.argument
        flag = option.flag or f"--{option.name.replace('_', '-')}"
        verb.add_argument(flag, dest=option.name, default=option.default, help=text, **how)


def _add_job(verb: Parser, *names: str) -> None:
    """Add these of the flags that jobs share."""
    _add_options(verb, (one for one in commands.JOB_OPTIONS if one.name in names))


def _add_reading(verb: Parser) -> None:
    _add_job(verb, "storage_options")
    verb.add_argument(
        "--hint", action="append", default=[], metavar="KEY=VALUE", help="what the files do not say; VALUE may be JSON"
    )
    verb.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_source(
    verb: Parser, nargs: Any = None, help: str = "a run's folder, a step's folder or a file; or its URL"
) -> None:
    _add_reading(verb)
    verb.add_argument("--tag", help="which step of a run; by default the one that `latest` names")
    verb.add_argument("source", nargs=nargs, metavar="SRC", help=help)


def _add_output(verb: Parser, nargs: Any = None, help: str = "a new folder") -> None:
    verb.add_argument("out", nargs=nargs, metavar="OUT", help=help)
    _add_job(verb, "device", "executor", "overwrite", "sync")


def _add_rescue(verb: Parser) -> None:
    verb.add_argument("--rescue", action="store_true", help="use what is whole of a damaged checkpoint")


def _add_deep(verb: Parser) -> None:
    verb.add_argument("--deep", action="store_true", help="also read every byte: checksums, NaN, replicas, masters")
    _add_job(verb, "executor")


def _lab(verb: Parser) -> None:
    verb.add_argument("path", nargs="?", metavar="PATH", help="the checkpoint to show; by default a sample")
    verb.add_argument("--port", type=int, help="the port on 127.0.0.1")
    verb.add_argument("--no-browser", action="store_true", help="only print the address")
    _add_job(verb, "storage_options")


def _inspect(verb: Parser) -> None:
    _add_source(verb)
    _add_rescue(verb)
    verb.add_argument(
        "--show", action="append", choices=commands.TABLES, help="a table, in full; by default layers and ranks"
    )
    verb.add_argument("--name", help="show the shards of this tensor")
    verb.add_argument("--state", help="show the shards of this state, such as exp_avg")
    verb.add_argument("--rank", type=int, help="show the shards that this rank saved")


def _check(verb: Parser) -> None:
    _add_source(verb)
    _add_deep(verb)


def _scan(verb: Parser) -> None:
    _add_reading(verb)
    verb.add_argument("source", metavar="FOLDER", help="a folder with checkpoints at any depth, or its URL")
    _add_deep(verb)


def _run(verb: Parser) -> None:
    _add_reading(verb)
    verb.add_argument("source", metavar="FOLDER", help="the folder that holds the run's steps, or its URL")
    verb.add_argument("--newest-good", action="store_true", help="print only the path to restart from; exit 1 if none")
    verb.add_argument("--report", metavar="OUT", help="also write the incident report, such as incident.html")
    _add_options(verb, [SAMPLE_OPTION])
    _add_job(verb, "device", "executor", "overwrite")


def _stats(verb: Parser) -> None:
    _add_source(verb)
    _add_rescue(verb)
    verb.add_argument("--include", action="append", metavar="GLOB", help="only the names that match; by default all")
    verb.add_argument("--state", help="such as weight or exp_avg; by default all")
    verb.add_argument("--by", choices=("tensor", "rank"), default="tensor", help="what a row stands for")
    _add_job(verb, "device", "executor")


def _merge(verb: Parser) -> None:
    _add_source(verb)
    _add_rescue(verb)
    _add_output(verb)
    _add_options(verb, merge_options())


def _average(verb: Parser) -> None:
    _add_source(verb, "+", "checkpoints of one model, in any layouts and formats")
    _add_output(verb)
    verb.add_argument("--weights", metavar="W,W,...", help="by default equal")
    _add_options(verb, merge_options())


def _combine(verb: Parser) -> None:
    from ckptlab.transforms.combine import OPTIONS

    _add_source(verb, "+", "models of one architecture: paths, URLs or Hub ids")
    _add_output(verb)
    _add_options(verb, [*OPTIONS, *merge_options()])


def _reshape(verb: Parser) -> None:
    _add_source(verb)
    _add_output(verb, "?", "a new folder; without it, a preview")
    _add_options(verb, {one.name: one for one in (*RESHAPE_OPTIONS, *WRITE_OPTIONS)}.values())


def _diff(verb: Parser) -> None:
    _add_source(verb, 2, "two checkpoints, in any layouts and formats")
    verb.add_argument("--state", help="such as weight or exp_avg; by default each side's most precise weights")
    _add_options(verb, [ALLOW])
    _add_job(verb, "device", "executor")


def _report(verb: Parser) -> None:
    _add_source(verb)
    verb.add_argument("out", metavar="OUT", help="a file ending .html, .xlsx, .md or .json; a folder .csv or .parquet")
    _add_options(verb, (*REPORT_OPTIONS, *DEGREES))
    _add_job(verb, "device", "executor", "overwrite")


# What each command runs, what adds its arguments, and its line of help.
COMMANDS = {
    "lab": (commands.lab, _lab, "open the explorer in JupyterLab"),
    "inspect": (commands.inspect, _inspect, "print a summary and tables"),
    "check": (commands.check, _check, "say whether a checkpoint is sound, and if not, why"),
    "scan": (commands.scan, _scan, "list and check every checkpoint under a folder"),
    "run": (commands.run, _run, "say where a run went wrong, and where to restart"),
    "stats": (commands.stats, _stats, "print the statistics of each tensor"),
    "merge": (commands.merge, _merge, "write the whole weights to the folder OUT"),
    "average": (commands.average, _average, "write the mean of several checkpoints to OUT"),
    "combine": (commands.combine, _combine, "combine fine-tunes by SLERP, TIES, DARE and so on"),
    "reshape": (commands.reshape, _reshape, "preview another layout, or write it to OUT"),
    "diff": (commands.diff, _diff, "say how two checkpoints differ; exit 1 if they do"),
    "report": (commands.report, _report, "report on SRC, or a reshape of it"),
}


def parser(command: str | None = None) -> Parser:
    """Make the parser of every command; or of just one, which then waits for no other's imports."""
    top = Parser(prog="ckptlab", description="Explore, check, reshape and merge distributed training checkpoints.")
    verbs = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [command] if command in COMMANDS else COMMANDS:
        run, add_arguments, summary = COMMANDS[name]
        verb = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add_arguments(verb)
        verb.set_defaults(run=run)
    return top
