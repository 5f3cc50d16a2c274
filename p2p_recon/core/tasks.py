"""What a model is asked to do, by the name that `data.task` gives it.

Classification needs nothing but the rows' labels. Each other task has targets: a row of numbers for
each example, with a number for each of the model's outputs.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.cell_text import DECIMAL_COMMA, to_number
from p2p_recon.core.errors import InputError
from p2p_recon.core.measures import F1, R2, Measure
from p2p_recon.core.units import counted

CLASSIFICATION = "classification"
MAX_LABELS, MAX_TARGET = 10_000, 1e15
_MOST_STRATA, _FEWEST_IN_A_STRATUM = 10, 10
_TRUTHS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}

Place: TypeAlias = Callable[[int, int], str]
"""This says where the cell of a row and a column is, for a message."""


class Targets(NamedTuple):
    values: Floats
    """These are float32, with a row for each example and a column for each of `names`."""
    names: list[Any]


class LearningTask(ABC):
    """A task holds no state. Outputs and targets are always of the shape [examples, outputs]."""

    name: ClassVar[str]
    measure: ClassVar[Measure]
    loss_name: ClassVar[str]
    """This is what `learner.loss` calls the task's own loss."""
    noun: ClassVar[str]
    """This is what one of the outputs stands for."""
    has_units: ClassVar[bool]
    curvature: ClassVar[float]
    """This bounds the second derivative of the loss by one output."""

    @abstractmethod
    def read(self, cells: NDArray[Any], names: list[Any], place: Place) -> Targets:
        """Turn a user's named columns of numbers or text into targets."""

    @abstractmethod
    def strata(self, targets: Targets) -> tuple[Integers, list[str]]:
        """Group like rows, and name each group. Skews deal strata as they would deal classes."""

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Any:
        """Return the mean loss of torch tensors, to train on."""

    @abstractmethod
    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Return each example's loss."""

    @abstractmethod
    def score(self, outputs: Floats, targets: Floats) -> float:
        """Return the task's measure."""

    @abstractmethod
    def answers(self, outputs: Floats) -> NDArray[Any]:
        """Return what the outputs predict, as scikit-learn would."""

    @abstractmethod
    def spelt_out(self, answer: NDArray[Any], names: list[Any]) -> dict[str, list[Any]]:
        """Give one input's answer as a list, under the word for what it holds."""


class Regression(LearningTask):
    name, measure, loss_name, noun = "regression", R2, "mse", "target"
    has_units, curvature = True, 2.0

    def read(self, cells: NDArray[Any], names: list[Any], place: Place) -> Targets:
        numbers = cells if cells.dtype.kind in "biuf" else _numbers_in(cells, place)
        is_sound = np.abs(numbers.astype(float)) <= MAX_TARGET
        _refuse(~is_sound, cells, place, f"a target must be a number within ±{MAX_TARGET:g}")
        return Targets(numbers.astype(np.float32), names)

    def strata(self, targets: Targets) -> tuple[Integers, list[str]]:
        """Cut the first target at its deciles, or at fewer quantiles if there are few rows."""
        first = targets.values[:, 0]
        count = min(_MOST_STRATA, max(1, len(first) // _FEWEST_IN_A_STRATUM))
        edges = np.quantile(first, np.arange(1, count) / count)
        found, strata = np.unique(edges.searchsorted(first), return_inverse=True)
        parts = (first[strata == number] for number in range(len(found)))
        names = [
            f"{place}: {_short(part.min())} to {_short(part.max())}"
            for place, part in enumerate(parts)
        ]
        return strata, names

    def loss(self, outputs: Any, targets: Any) -> Any:
        return (outputs - targets).square().mean()

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        losses: Floats = np.square(outputs.astype(float) - targets).mean(axis=1)
        return losses

    def score(self, outputs: Floats, targets: Floats) -> float:
        """Average the outputs' R². One whose target never varies scores 1 if exact, or else 0."""
        if len(targets) < 2:
            return math.nan
        errors = np.square(outputs.astype(float) - targets).mean(axis=0)
        variances = targets.var(axis=0, dtype=float)
        unexplained = np.divide(errors, variances, out=np.sign(errors), where=variances > 0)
        return max(self.measure.least, 1 - float(unexplained.mean()))

    def answers(self, outputs: Floats) -> NDArray[Any]:
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def spelt_out(self, answer: NDArray[Any], names: list[Any]) -> dict[str, list[Any]]:
        return {"values": [float(str(value)) for value in np.atleast_1d(answer)]}


class MultiLabel(LearningTask):
    name, measure, loss_name, noun = "multi-label", F1, "binary-cross-entropy", "label"
    has_units, curvature = False, 0.25

    def read(self, cells: NDArray[Any], names: list[Any], place: Place) -> Targets:
        """Take a column of 0 and 1 for each label, or else cells that name the rows' labels."""
        if cells.dtype.kind in "biuf":
            flags = cells.astype(float)
            has_names = len(names) == 1 and flags.max() > 1 and not (flags % 1).any()
            cells = cells.astype(np.int64) if has_names else cells
        else:
            texts, places = np.unique(cells, return_inverse=True)
            found = [_TRUTHS.get(text.lower(), math.nan) for text in texts.tolist()]
            flags = np.array(found, float)[places].reshape(cells.shape)
            is_other = np.isnan(flags[cells != ""])
            has_names = is_other.any() if len(names) == 1 else is_other.all()
        if has_names:
            return _named_labels(cells.astype(str), place)
        _refuse(~np.isin(flags, (0, 1)), cells, place, "a label's column must hold 0 or 1")
        return Targets(flags.astype(np.float32), names)

    def strata(self, targets: Targets) -> tuple[Integers, list[str]]:
        """Group the rows by their rarest label. Those with none are a group of their own."""
        order = targets.values.sum(axis=0).argsort(kind="stable")
        has = targets.values[:, order] > 0
        rarest = np.where(has.any(axis=1), order[has.argmax(axis=1)], len(order))
        found, strata = np.unique(rarest, return_inverse=True)
        names = [*(f"rarest: {name}" for name in targets.names), "no label"]
        return strata, [names[number] for number in found]

    def loss(self, outputs: Any, targets: Any) -> Any:
        return (outputs.logaddexp(outputs.new_zeros(())) - targets * outputs).mean()

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        logits = outputs.astype(float)
        losses: Floats = (np.logaddexp(0, logits) - targets * logits).mean(axis=1)
        return losses

    def score(self, outputs: Floats, targets: Floats) -> float:
        """Return the micro-averaged F1, for which each pair of an example and a label counts."""
        if not len(targets):
            return math.nan
        is_said, is_true = outputs > 0, targets > 0
        return float(2 * (is_said & is_true).sum() / max(1, is_said.sum() + is_true.sum()))

    def answers(self, outputs: Floats) -> NDArray[Any]:
        return (outputs > 0).astype(np.int64)

    def spelt_out(self, answer: NDArray[Any], names: list[Any]) -> dict[str, list[Any]]:
        return {"labels": [names[number] for number in np.flatnonzero(answer)]}


TASKS: dict[str, LearningTask] = {each.name: each for each in (Regression(), MultiLabel())}
"""These are the tasks that have targets."""


def _short(number: float) -> str:
    """Round to four digits, with no exponent below a million."""
    return format(float(f"{number:.4g}"), "g")


def _refuse(is_bad: NDArray[np.bool_], cells: NDArray[Any], place: Place, rule: str) -> None:
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0].tolist()
        cell = cells[row, column].item()
        found = "is missing" if cell == "" or cell != cell else f"holds {cell!r:.40}"
        raise InputError(f"{place(row, column)} {found}; {rule}", key="data.source")


def _numbers_in(cells: NDArray[Any], place: Place) -> Floats:
    """Read numbers in text. Any other cell becomes NaN."""
    texts, places = np.unique(cells, return_inverse=True)
    texts, places = texts.tolist(), places.reshape(cells.shape)
    has_commas = any(map(DECIMAL_COMMA.fullmatch, texts))
    unclear = re.compile(r"[-+]?\d+\.\d+" if has_commas else r"[-+]?[1-9]\d{0,2},\d{3}")
    rule = "that may be a decimal mark or a mark of thousands, so save numbers as 1234.5"
    _refuse(np.array([bool(unclear.fullmatch(text)) for text in texts])[places], cells, place, rule)
    numbers: Floats = np.array(
        [
            to_number(text.replace(".", "").replace(",", ".") if has_commas else text)
            for text in texts
        ],
        float,
    )[places]
    return numbers


def _named_labels(cells: NDArray[np.str_], place: Place) -> Targets:
    """Read cells such as `a|b`, `a; b` or `['a', 'b']`. An empty one has no label."""
    whole = "".join(cells.ravel().tolist())
    sign = next((sign for sign in "|;" if sign in whole), ",")
    rows = [
        {part.strip(" []{}'\"") for cell in row for part in cell.split(sign)} - {""}
        for row in cells.tolist()
    ]
    found = sorted(set[str]().union(*rows))
    if not 0 < len(found) <= MAX_LABELS:
        cause = f"begins {counted(len(found), 'different label')}; there may be 1 to {MAX_LABELS:,}"
        raise InputError(f"{place(0, 0)} {cause}", key="data.source")
    are_numbers = all(re.fullmatch(r"0|[1-9]\d{0,17}", name) for name in found)
    names: list[Any] = sorted(map(int, found)) if are_numbers else found
    column_of = {str(name): column for column, name in enumerate(names)}
    flags = np.zeros((len(rows), len(names)), np.float32)
    for row, own in zip(flags, rows, strict=True):
        row[[column_of[name] for name in own]] = 1
    return Targets(flags, names)
