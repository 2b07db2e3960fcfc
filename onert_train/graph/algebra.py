"""Symbolic expressions in one tensor `x`, kept in a normal form.

Converters spell layer normalization, softmax or GELU in many ways. Equivalent spellings get equal
expressions, so the compiler can recognize a formula without one pattern per converter.

An expression is a sum of terms. A term is a coefficient times a product of powers of atoms.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple


class Atom(NamedTuple):
    """A factor that is not expanded further: `x` itself, or a function applied to `argument`."""

    function: str
    argument: Hashable = None
    is_per_row: bool = False  # Whether it is constant along the last axis.


Term = frozenset[tuple[Atom, float]]
"""A product of atoms, each with its exponent."""

_TOLERANCE = 1e-6  # Converters fold constants in float32.


class Expression:
    """A sum of terms with coefficients. Equality allows for float32 rounding."""

    def __init__(self, terms: Iterable[tuple[Term, float]] = ()) -> None:
        """Add up like terms, and drop those that cancel."""
        sums: dict[Term, float] = {}
        magnitudes: dict[Term, float] = {}
        for term, coefficient in terms:
            sums[term] = sums.get(term, 0) + coefficient
            magnitudes[term] = magnitudes.get(term, 0) + abs(coefficient)
        self.terms: Mapping[Term, float] = {
            term: total
            for term, total in sums.items()
            if not abs(total) <= _TOLERANCE * magnitudes[term]
        }

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Expression)
            and self.terms.keys() == other.terms.keys()
            and all(
                math.isclose(coefficient, other.terms[term], rel_tol=_TOLERANCE)
                for term, coefficient in self.terms.items()
            )
        )

    def __add__(self, other: "Expression") -> "Expression":
        return Expression([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Expression") -> "Expression":
        return self + number(-1) * other

    def __mul__(self, other: "Expression") -> "Expression":
        return Expression(
            (_multiply_terms(left, right), left_coefficient * right_coefficient)
            for left, left_coefficient in self.terms.items()
            for right, right_coefficient in other.terms.items()
        )

    def __pow__(self, exponent: float) -> "Expression":
        """Raise to a power. `1 / (1 + exp(z))` becomes `logistic(-z)`.

        A power that cannot be expanded becomes a "group" atom.
        """
        if exponent in (1, 2, 3):
            return math.prod([self] * int(exponent), start=number(1))
        if exponent == -1 and len(self.terms) == 1:
            ((term, coefficient),) = self.terms.items()
            return Expression(
                [(frozenset((atom, -power) for atom, power in term), 1 / coefficient)]
            )
        exp_arguments = self.arguments("exp") if exponent == -1 else []
        if exp_arguments and self == number(1) + call("exp", exp_arguments[0]):
            return call("logistic", number(-1) * exp_arguments[0])
        return from_atom(Atom("group", self, self.is_per_row), exponent)

    @property
    def is_per_row(self) -> bool:
        """Whether the expression is constant along the last axis."""
        return all(atom.is_per_row for atom in self.atoms)

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for term in self.terms for atom, _ in term))

    def arguments(self, function: str) -> list["Expression"]:
        """Return the argument of each atom that applies `function`."""
        arguments = (atom.argument for atom in self.atoms if atom.function == function)
        return [argument for argument in arguments if isinstance(argument, Expression)]

    @property
    def constant(self) -> float | None:
        """The expression's value if it is a plain number, or else None."""
        return None if self.atoms else sum(self.terms.values())

    def coefficient_of(self, monomial: "Expression") -> float:
        """Return the coefficient of the term that the one-term expression `monomial` has, or 0."""
        return self.terms.get(next(iter(monomial.terms)), 0.0)

    def mean(self) -> "Expression":
        """Return the mean along the last axis. Factors that are constant there stay outside it."""
        terms = []
        for term, coefficient in self.terms.items():
            varying = frozenset(pair for pair in term if not pair[0].is_per_row)
            averaged = frozenset([(Atom("mean", varying, True), 1.0)] if varying else [])
            terms.append((_multiply_terms(term - varying, averaged), coefficient))
        return Expression(terms)


SymbolicFunction = Callable[..., Expression | None]
"""An element-wise operator applied to expressions. None means that no `Expression` fits."""


def _multiply_terms(a: Term, b: Term) -> Term:
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(pair for pair in powers.items() if pair[1])


def number(value: float) -> Expression:
    """Return the expression for a constant."""
    return Expression([(frozenset(), value)])


def from_atom(atom: Atom, power: float = 1) -> Expression:
    """Return the expression `atom ** power`."""
    return Expression([(frozenset([(atom, power)]), 1)])


def call(function: str, argument: Expression) -> Expression:
    """Return the expression `function(argument)`."""
    return from_atom(Atom(function, argument, argument.is_per_row))


X = from_atom(Atom("x"))
ROW_MAX = from_atom(Atom("largest", is_per_row=True))  # The maximum of `x` along the last axis.
VARIANCE = (X * X).mean() - X.mean() ** 2
