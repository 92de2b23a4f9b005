"""Sums of products."""

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import NUMBERS, Record
from portanet.conformance.tolerances import SUM
from portanet.conformance.values import TERMS
from portanet.reference import linalg

_EQUATIONS = (
    "ij,jk->ik", "ij->ji", "ii->", "ii->i", "i,j", "ij,ij->", "ji,kj", "bij,bkj->bik", "ijk,ikl->lj", "i,ij,j->",
    "...ij,...jk->...ik", "ij,jk,kl->il", "iij,j->i", "ij->",
)  # fmt: skip


def _multiplied(d: Draw) -> Call:
    batch = d.shape([0, 1, 2], elements=6) if d.flag() else ()
    rows, depth, columns = (d.length(most=5 if d.smooth else 33) for _ in range(3))
    left, right = (*d.narrower(batch), rows, depth), (*d.narrower(batch), depth, columns)
    return Call(d.tensor(d.option(left, left, (depth,)), TERMS), d.tensor(d.option(right, right, (depth,)), TERMS))


def _contracted(d: Draw) -> Call:
    count = d.option(1, 0, 2)
    shared = [d.length(most=5) for _ in range(count)]
    left, right = (d.shape(range(3), elements=8) for _ in range(2))
    if d.flag():
        return Call(d.tensor((*left, *shared), TERMS), d.tensor((*shared, *right), TERMS), axes=count)
    axes = list(range(count)), [-1 - at for at in range(count)]
    return Call(d.tensor((*shared, *left), TERMS), d.tensor((*right, *shared[::-1]), TERMS), axes=axes)


def _dotted(d: Draw) -> Call:
    shape = d.shape(range(1, 4))
    axis = d.option(*range(-1, -len(shape) - 1, -1))
    return Call(d.tensor(shape, TERMS), d.tensor((*d.narrower(shape[:axis]), *shape[axis:]), TERMS), axis=axis)


def _summed(d: Draw) -> Call:
    equation = d.option(*_EQUATIONS)
    lengths = {letter: d.length(most=5) for letter in "bijkl"}
    terms = equation.partition("->")[0].replace("...", "b").split(",")
    return Call(equation, *[d.tensor(tuple(lengths[letter] for letter in term), TERMS) for term in terms])


_MISFITS = Call(ones(2, 3), ones(2, 3))

RECORDS = [
    Record(
        "matmul",
        linalg.matmul,
        _multiplied,
        SUM,
        dtypes=NUMBERS,
        raises={ValueError: [_MISFITS, Call(ones(), ones(1)), Call(ones(2, 1, 1), ones(3, 1, 1))]},
    ),
    Record(
        "tensordot", np.tensordot, _contracted, SUM, dtypes=NUMBERS, raises={ValueError: [Call(*_MISFITS.args, axes=1)]}
    ),
    Record("vecdot", linalg.vecdot, _dotted, SUM, dtypes=NUMBERS, raises={ValueError: [Call(ones(3), ones(1))]}),
    Record(
        "einsum",
        linalg.einsum,
        _summed,
        SUM,
        dtypes=NUMBERS,
        raises={ValueError: [Call("ij,jk->ik", *_MISFITS.args), Call("i->j", ones(2)), Call("ij", ones(2))]},
    ),
    Record(
        "linalg.outer",
        np.outer,
        lambda d: Call(d.tensor((d.length(),)), d.tensor((d.length(),))),
        dtypes=NUMBERS,
        raises={ValueError: [_MISFITS]},
    ),
]
