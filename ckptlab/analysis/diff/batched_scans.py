"""Asking about many pairs of tensors at once.

An inquiry is a generator: it yields a question, is sent the answer, and decides what to ask next. The questions of
all inquiries go through the engine together, in rounds, so that small tensors share tasks and every worker is busy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ckptlab.core.regions import Shape
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.storage.files import File
from ckptlab.view.expressions import Expression, flat

T = TypeVar("T")
PROBE_ELEMENTS = 1024
BAR_FROM_BYTES = 2**26  # a smaller round is over before its bar could be read


class Question(NamedTuple):
    scans: Sequence[Scan]
    answer: Any  # before any chunk
    fold: Callable[[Any, int, Any], Any]  # the answer so far, the position of a scan, and the result of a chunk


Inquiry = Generator[Question, Any, T]


def box(tensor: Expression, size: Shape, offset: Shape | None = None) -> Expression:
    return tensor.part(offset or (0,) * len(size), size)


def holds(scans: Sequence[Scan]) -> Inquiry[bool]:
    """Whether the functions are true of every chunk."""
    return (yield Question(scans, True, lambda answer, _, result: answer and bool(result)))


def holds_throughout(function: Callable[..., Any], *inputs: Expression, raw: bool = False) -> Inquiry[bool]:
    """Say whether `function` is true of every element. The first few go first, as they refute most guesses."""
    count = inputs[0].numel
    for stop in sorted({min(count, PROBE_ELEMENTS), count}):
        parts = tuple(flat(one, 0, stop) for one in inputs)
        if stop and not (yield from holds([Scan(function, parts, raw)])):
            return False
    return True


def pursue(inquiries: Sequence[Inquiry[T]], files: Sequence[File], options: JobOptions) -> list[T]:
    """Run the inquiries together, a round of scans at a time, and return the result of each."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(inquiries)))
    done = 0
    while answers:
        questions = {}
        for position, answer in answers.items():
            try:
                questions[position] = inquiries[position].send(answer)
            except StopIteration as end:
                results[position] = end.value
        scans = [scan for question in questions.values() for scan in question.scans]
        size = sum(scan.footprint for scan in scans)
        answers = _answers(questions, scans, files, _for_round(options, done, size))
        done += size
    return [results[position] for position in range(len(inquiries))]


def _for_round(options: JobOptions, before: int, size: int) -> JobOptions:
    if callable(report := options.progress):
        return replace(options, progress=lambda done, total: report(before + done, before + total))
    return replace(options, progress=report and size >= BAR_FROM_BYTES)


def _answers(
    questions: dict[int, Question], scans: Sequence[Scan], files: Sequence[File], options: JobOptions
) -> dict[int, Any]:
    answers = {asker: question.answer for asker, question in questions.items()}
    places = [(asker, at) for asker, question in questions.items() for at in range(len(question.scans))]
    with contextlib.closing(run_scans("Comparing", scans, files, options)) as chunks:
        for chunk in chunks:
            asker, at = places[chunk.scan]
            answers[asker] = questions[asker].fold(answers[asker], at, chunk.result)
    return answers
