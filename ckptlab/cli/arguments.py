"""The options of each command."""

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
from ckptlab.transforms.combine import OPTIONS as COMBINE_OPTIONS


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


def _add_options(verb: Parser, options: Iterable[Option]) -> Parser:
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
    return verb


def _only(*names: str) -> Parser:
    """Make a parent parser with some of the flags that jobs share."""
    return _add_options(Parser(add_help=False), (one for one in commands.JOB_OPTIONS if one.name in names))


def parser() -> Parser:
    top = Parser(prog="ckptlab", description="Explore and merge distributed training checkpoints.")
    verbs = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    stored, cluster, job = _only("storage_options"), _only("executor"), _only("device", "executor", "overwrite", "sync")
    common = Parser(add_help=False, parents=[stored])
    common.add_argument(
        "--hint", action="append", default=[], metavar="KEY=VALUE", help="what the files do not say; VALUE may be JSON"
    )
    common.add_argument("--json", action="store_true", help="print the result as JSON")
    opening = Parser(add_help=False, parents=[common])
    opening.add_argument("--tag", help="which step of a run; by default the one that `latest` names")
    rescue, deep = Parser(add_help=False), Parser(add_help=False, parents=[cluster])
    rescue.add_argument("--rescue", action="store_true", help="use what is whole of a damaged checkpoint")
    deep.add_argument("--deep", action="store_true", help="also read every byte: checksums, NaN, replicas, masters")
    source = Parser(add_help=False, parents=[opening])
    source.add_argument("source", metavar="SRC", help="a run's folder, a step's folder or a file; or its URL")

    verb = verbs.add_parser("lab", parents=[stored], help="open the explorer in JupyterLab")
    verb.add_argument("path", nargs="?", metavar="PATH", help="the checkpoint to show; by default a sample")
    verb.add_argument("--port", type=int, help="the port on 127.0.0.1")
    verb.add_argument("--no-browser", action="store_true", help="only print the address")
    verb.set_defaults(run=commands.lab)

    verb = verbs.add_parser("inspect", parents=[source, rescue], help="print a summary and tables")
    verb.add_argument(
        "--show", action="append", choices=commands.TABLES, help="a table, in full; by default layers and ranks"
    )
    verb.set_defaults(run=commands.inspect)

    verb = verbs.add_parser("check", parents=[source, deep], help="say whether a checkpoint is sound, and if not, why")
    verb.set_defaults(run=commands.check)

    verb = verbs.add_parser("scan", parents=[common, deep], help="list and check every checkpoint under a folder")
    verb.add_argument("source", metavar="FOLDER")
    verb.set_defaults(run=commands.scan)

    verb = verbs.add_parser(
        "run",
        parents=[common, _only("device", "executor", "overwrite")],
        help="say where a run went wrong, and where to restart",
    )
    verb.add_argument("source", metavar="FOLDER", help="the folder that holds the run's steps, or its URL")
    verb.add_argument("--newest-good", action="store_true", help="print only the path to restart from; exit 1 if none")
    verb.add_argument("--report", metavar="OUT", help="also write the incident report, such as incident.html")
    _add_options(verb, [SAMPLE_OPTION])
    verb.set_defaults(run=commands.run)

    verb = verbs.add_parser("merge", parents=[source, job, rescue], help="write the whole weights to the folder OUT")
    verb.add_argument("out", metavar="OUT", help="a new folder")
    _add_options(verb, merge_options())
    verb.set_defaults(run=commands.merge)

    verb = verbs.add_parser("average", parents=[opening, job], help="write the mean of several checkpoints to OUT")
    verb.add_argument("source", nargs="+", metavar="SRC", help="checkpoints of one model, in any layouts and formats")
    verb.add_argument("out", metavar="OUT", help="a new folder")
    verb.add_argument("--weights", metavar="W,W,...", help="by default equal")
    _add_options(verb, merge_options())
    verb.set_defaults(run=commands.average)

    verb = verbs.add_parser("combine", parents=[opening, job], help="combine fine-tunes by SLERP, TIES, DARE and so on")
    verb.add_argument("source", nargs="+", metavar="SRC", help="models of one architecture: paths, URLs or Hub ids")
    verb.add_argument("out", metavar="OUT", help="a new folder")
    _add_options(verb, [*COMBINE_OPTIONS, *merge_options()])
    verb.set_defaults(run=commands.combine)

    verb = verbs.add_parser("reshape", parents=[source, job], help="preview another layout, or write it to OUT")
    verb.add_argument("out", nargs="?", metavar="OUT", help="a new folder; without it, a preview")
    _add_options(verb, {one.name: one for one in (*RESHAPE_OPTIONS, *WRITE_OPTIONS)}.values())
    verb.set_defaults(run=commands.reshape)

    computing = _only("device", "executor")
    verb = verbs.add_parser("stats", parents=[source, rescue, computing], help="print the statistics of each tensor")
    verb.add_argument("--include", action="append", metavar="GLOB", help="only the names that match; by default all")
    verb.add_argument("--state", help="such as weight or exp_avg; by default all")
    verb.add_argument("--by", choices=("tensor", "rank"), default="tensor", help="what a row stands for")
    verb.set_defaults(run=commands.stats)

    verb = verbs.add_parser(
        "diff", parents=[opening, computing], help="say how two checkpoints differ; exit 1 if they do"
    )
    verb.add_argument("source", nargs=2, metavar="SRC", help="two checkpoints, in any layouts and formats")
    verb.add_argument("--state", help="such as weight or exp_avg; by default each side's most precise weights")
    _add_options(verb, [ALLOW])
    verb.set_defaults(run=commands.diff)

    verb = verbs.add_parser(
        "report", parents=[source, computing, _only("overwrite")], help="report on SRC, or a reshape of it"
    )
    verb.add_argument("out", metavar="OUT", help="a file ending .html, .xlsx, .md or .json; a folder .csv or .parquet")
    _add_options(verb, (*REPORT_OPTIONS, *DEGREES))
    verb.set_defaults(run=commands.report)
    return top
