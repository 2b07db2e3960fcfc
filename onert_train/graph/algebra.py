"""Expressions in one tensor, in a normal form: two spellings of one formula come out equal.

An expression is a sum of terms. A term is a number times powers of atoms.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple


class Atom(NamedTuple):
    function: str
    argument: Hashable = None
    is_per_row: bool = False  # It is the same along the last axis.


Term = frozenset[tuple[Atom, float]]
_TOLERANCE = 1e-6  # Converters fold constants in float32.


class Expression:
    def __init__(self, terms: Iterable[tuple[Term, float]] = ()) -> None:
        sums, sizes = dict[Term, float](), dict[Term, float]()
        for term, number in terms:
            sums[term], sizes[term] = sums.get(term, 0) + number, sizes.get(term, 0) + abs(number)
        self.terms: Mapping[Term, float] = {
            term: total
            for term, total in sums.items()
            if not abs(total) <= _TOLERANCE * sizes[term]
        }

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Expression)
            and self.terms.keys() == other.terms.keys()
            and all(
                math.isclose(n, other.terms[t], rel_tol=_TOLERANCE) for t, n in self.terms.items()
            )
        )

    def __add__(self, other: "Expression") -> "Expression":
        return Expression([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Expression") -> "Expression":
        return self + number(-1) * other

    def __mul__(self, other: "Expression") -> "Expression":
        pairs = [(a, b) for a in self.terms.items() for b in other.terms.items()]
        return Expression((_product(a[0], b[0]), a[1] * b[1]) for a, b in pairs)

    def __pow__(self, exponent: float) -> "Expression":
        if exponent in (1, 2, 3):
            return math.prod([self] * int(exponent), start=number(1))
        if exponent == -1 and len(self.terms) == 1:
            ((term, factor),) = self.terms.items()
            return Expression([(frozenset((atom, -power) for atom, power in term), 1 / factor)])
        decays = self.arguments("exp") if exponent == -1 else []
        if decays and self == number(1) + call("exp", decays[0]):
            return call("logistic", number(-1) * decays[0])
        return of(Atom("group", self, self.is_per_row), exponent)

    @property
    def is_per_row(self) -> bool:
        return all(atom.is_per_row for atom in self.atoms)

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for term in self.terms for atom, _ in term))

    def arguments(self, function: str) -> list["Expression"]:
        found = (atom.argument for atom in self.atoms if atom.function == function)
        return [argument for argument in found if isinstance(argument, Expression)]

    @property
    def constant(self) -> float | None:
        return None if self.atoms else sum(self.terms.values())

    def factor_of(self, single: "Expression") -> float:
        """Of the one term that `single` has."""
        return self.terms.get(next(iter(single.terms)), 0.0)

    def mean(self) -> "Expression":
        """Along the last axis. What is the same along it stays outside."""
        terms = []
        for term, factor in self.terms.items():
            inside = frozenset(pair for pair in term if not pair[0].is_per_row)
            averaged = frozenset([(Atom("mean", inside, True), 1.0)] if inside else [])
            terms.append((_product(term - inside, averaged), factor))
        return Expression(terms)


Algebra = Callable[..., Expression | None]


def _product(a: Term, b: Term) -> Term:
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(pair for pair in powers.items() if pair[1])


def number(value: float) -> Expression:
    return Expression([(frozenset(), value)])


def of(atom: Atom, power: float = 1) -> Expression:
    return Expression([(frozenset([(atom, power)]), 1)])


def call(function: str, argument: Expression) -> Expression:
    return of(Atom(function, argument, argument.is_per_row))


X = of(Atom("x"))
LARGEST = of(Atom("largest", is_per_row=True))
VARIANCE = (X * X).mean() - X.mean() ** 2
