"""A formula's terms, by the algebra of Wilkinson and Rogers (1973) and with lme4's bars.

The library `formulae` parses the text. Nothing in a formula is ever run as Python.

    variable   A column, or a call on columns such as log(dose).
    term       A product of variables. The empty one is the intercept.
    bar        (terms | grouping), whose terms have a random coefficient for each level.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner

from jbrnn.tables.messages import listed

FUNCTIONS = ("abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt")
FACTORS = ("factor", "as.factor", "C")
_CALLS = (*FUNCTIONS, *FACTORS, "I", "scale", "poly")
_OPERATORS = ("+", "-", "*", "/", "**")
_MOST_TERMS = 500
_MOST_DEGREE = 12
_MOST_LENGTH = 20_000


@dataclasses.dataclass(frozen=True)
class Variable:
    """A variable, which is known by its name.

    Attributes:
        node: Its expression.
        degree: For one of poly's columns, which one.
    """

    name: str
    node: Any = dataclasses.field(compare=False, repr=False)
    degree: int = 0

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return _columns(self.node)


Term: TypeAlias = tuple[Variable, ...]


class Terms(NamedTuple):
    """Distinct terms, the main effects first."""

    has_intercept: bool
    terms: tuple[Term, ...]

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(itertools.chain(*self.terms)))


class Bar(NamedTuple):
    """A random term. With two strokes, its terms are not correlated."""

    terms: Terms
    grouping: Term
    are_correlated: bool


class Formula(NamedTuple):
    """A formula. Its responses are those of `cbind`, or a single one."""

    text: str
    responses: tuple[Variable, ...]
    fixed: Terms
    bars: tuple[Bar, ...]
    offsets: tuple[Variable, ...]

    @property
    def predictors(self) -> list[Variable]:
        """All variables on the right, but for the groupings."""
        of_bars = [variable for bar in self.bars for variable in bar.terms.variables]
        return list(dict.fromkeys([*self.fixed.variables, *of_bars, *self.offsets]))

    @property
    def groupings(self) -> list[Variable]:
        return list(dict.fromkeys(variable for bar in self.bars for variable in bar.grouping))

    @property
    def columns(self) -> list[str]:
        variables = *self.responses, *self.predictors, *self.groupings
        return list(dict.fromkeys(name for variable in variables for name in variable.columns))


def parse(text: str) -> Formula:
    """Reads a formula.

    >>> formula = parse("yield ~ rep * dose + (1 | rep/block)")
    >>> [name_of(term) for term in formula.fixed.terms]
    ['rep', 'dose', 'rep:dose']
    >>> [name_of(bar.grouping) for bar in formula.bars]
    ['rep', 'rep:block']
    """
    if not isinstance(text, str) or text.count("~") < 1:
        raise ValueError(f'A formula is text like "y ~ x + (1 | group)", not {text!r:.80}.')
    try:
        return _formula(text, _tree(text))
    except RecursionError:
        raise ValueError(f"The formula {text!r:.80} is too long or too deeply nested.") from None
    except (ParseError, ScanError, _Unsupported) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"The formula {text!r:.200} cannot be read: {cause}.") from None


def name_of(term: Term) -> str:
    return ":".join(variable.name for variable in term)


def function_of(node: Any) -> str | None:
    """Returns the name of the function that a node calls, if it is a call."""
    if isinstance(node, expr.Call):
        return _text(node.callee)
    return None


def column_of(node: Any) -> str | None:
    """Returns the name of the column that a node is, if it is one."""
    if isinstance(node, expr.Variable):
        return node.name.lexeme
    if isinstance(node, expr.QuotedName):
        return node.expression.lexeme[1:-1]
    return None


class _Unsupported(Exception):
    """What the parser accepts, and a mixed model cannot use."""


def _tree(text: str) -> Any:
    """Parses the text, with R's ^ for a power and lme4's || as a single operator."""
    if len(text) > _MOST_LENGTH:
        raise RecursionError
    if text.count("`") % 2:
        raise _Unsupported("a ` is not closed")
    spelled = re.sub(r"(`[^`]*`)|\^", lambda match: match[1] or "**", text)
    tokens: list[Any] = []
    for token in Scanner(spelled).scan(add_intercept=False):
        if token.kind == "PERIOD":
            raise _Unsupported("a dot for all other columns is not supported. Name them")
        if token.kind == "PIPE" and tokens and tokens[-1].lexeme == "|":
            tokens[-1].lexeme = "||"
        else:
            tokens.append(token)
    parser = Parser(tokens)
    tree = parser.parse()
    if parser.peek().kind == "PIPE":
        raise _Unsupported("a random term needs brackets, as in (1 | group)")
    if not parser.at_end():
        raise _Unsupported(
            f"{parser.peek().lexeme!r} is out of place. A name with spaces or signs needs `ticks`"
        )
    return tree


def _formula(text: str, tree: Any) -> Formula:
    if _operator(tree) != "~":
        raise _Unsupported("it needs a response before the ~")
    responses = tree.left.args if function_of(tree.left) == "cbind" else [tree.left]
    if not responses:
        raise _Unsupported("cbind needs the responses' columns")
    fixed = []
    bars = []
    offsets = []
    for is_added, node in _summands(tree.right):
        is_bar = _operator(node) in ("|", "||")
        if not is_added and (is_bar or function_of(node) == "offset"):
            raise _Unsupported(f"{_text(node)} cannot be taken away")
        if is_bar:
            bars += _bars(node)
        elif function_of(node) == "offset" and len(node.args) == 1:
            offsets.append(_variable(node.args[0]))
        else:
            fixed.append((is_added, node))
    variables = tuple(map(_variable, responses))
    return Formula(text, variables, _terms(fixed), tuple(bars), tuple(offsets))


def _bars(node: Any) -> list[Bar]:
    terms = _terms(_summands(node.left))
    if not (terms.has_intercept or terms.terms):
        raise _Unsupported(f"({_text(node)}) has no coefficient")
    return [Bar(terms, grouping, _operator(node) == "|") for grouping in _expanded(node.right)]


def _summands(node: Any, is_added: bool = True) -> list[tuple[bool, Any]]:
    """Returns the parts of a sum, each with whether it is added or taken away."""
    if isinstance(node, expr.Grouping):
        return _summands(node.expression, is_added)
    if isinstance(node, expr.Unary):
        return _summands(node.right, is_added == (node.operator.lexeme == "+"))
    if _operator(node) in ("+", "-"):
        of_right = is_added == (_operator(node) == "+")
        return _summands(node.left, is_added) + _summands(node.right, of_right)
    return [(is_added, node)]


def _terms(summands: list[tuple[bool, Any]]) -> Terms:
    has_intercept = True
    terms: list[Term] = []
    for is_added, node in summands:
        if isinstance(node, expr.Literal) and node.value in (0, 1):
            has_intercept = is_added == bool(node.value)
        elif is_added:
            terms = _distinct([*terms, *_expanded(node)])
        else:
            taken_away = set(map(frozenset, _expanded(node)))
            terms = [term for term in terms if frozenset(term) not in taken_away]
    return Terms(has_intercept, tuple(sorted(terms, key=len)))


def _expanded(node: Any) -> list[Term]:
    """Returns the terms that an expression stands for."""
    operator = _operator(node)
    if isinstance(node, expr.Grouping) or operator in ("+", "-"):
        return list(_terms(_summands(node)).terms)
    if operator in ("|", "||"):
        raise _Unsupported(f"({_text(node)}) can only be added, and not within another term")
    if operator == "**":
        base = _expanded(node.left)
        power = base
        for _ in range(_whole_number(node.right, "a power") - 1):
            power = _distinct([*power, *_products(power, base)])
        return power
    if operator in (":", "*", "/"):
        left = _expanded(node.left)
        right = _expanded(node.right)
        if operator == ":":
            return _products(left, right)
        if operator == "*":
            return _distinct([*left, *right, *_products(left, right)])
        return _distinct([*left, *_products([tuple(itertools.chain(*left))], right)])
    if function_of(node) == "poly" and len(node.args) == 2:
        degrees = range(1, 1 + _whole_number(node.args[1], "poly's degree"))
        inner = _variable(node.args[0]).node
        return [(Variable(f"{_text(node)}[{degree}]", inner, degree),) for degree in degrees]
    if operator is not None or isinstance(node, expr.Literal | expr.Unary):
        raise _Unsupported(f"{_text(node)} is no term. For arithmetic, write I({_text(node)})")
    return [(_variable(node),)]


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    return _distinct(tuple(dict.fromkeys(a + b)) for a, b in itertools.product(left, right))


def _distinct(terms: Iterable[Term]) -> list[Term]:
    by_variables: dict[frozenset[Variable], Term] = {}
    for term in terms:
        by_variables.setdefault(frozenset(term), term)
        if len(by_variables) > _MOST_TERMS:
            raise _Unsupported(f"it has over {_MOST_TERMS} terms")
    return list(by_variables.values())


def _whole_number(node: Any, what: str) -> int:
    if not isinstance(node, expr.Literal) or node.value not in range(1, _MOST_DEGREE + 1):
        raise _Unsupported(f"{what} must be a whole number from 1 to {_MOST_DEGREE}")
    return int(node.value)


def _variable(node: Any) -> Variable:
    if not _columns(node):
        raise _Unsupported(f"{_text(node)} names no column")
    return Variable(column_of(node) or _text(node), node)


def _columns(node: Any) -> list[str]:
    """Returns the columns of an expression, and refuses one that is not arithmetic on columns."""
    function = function_of(node)
    column = column_of(node)
    if column is not None and getattr(node, "level", None) is None:
        return [column]
    if isinstance(node, expr.Literal) and type(node.value) in (int, float):
        return []
    if isinstance(node, expr.Grouping):
        return _columns(node.expression)
    if isinstance(node, expr.Unary):
        return _columns(node.right)
    if _operator(node) in _OPERATORS:
        return _columns(node.left) + _columns(node.right)
    if function in _CALLS and function != "poly" and len(node.args) == 1:
        return _columns(node.args[0])
    if function in _CALLS:
        raise _Unsupported(f"{function} takes one argument, or as a term poly(x, degree)")
    if function is not None:
        raise _Unsupported(
            f"the function {function} is not supported. Add its result to the data as a column, "
            f"or use one of {listed([*_CALLS, 'offset'], 20)}"
        )
    raise _Unsupported(f"{_text(node)} is not supported. Add its result to the data as a column")


def _operator(node: Any) -> str | None:
    if isinstance(node, expr.Binary):
        return node.operator.lexeme
    return None


def _text(node: Any) -> str:
    if isinstance(node, expr.Binary):
        operator = {"**": "^", ":": ":"}.get(node.operator.lexeme, f" {node.operator.lexeme} ")
        return f"{_text(node.left)}{operator}{_text(node.right)}"
    if isinstance(node, expr.Unary):
        return f"{node.operator.lexeme}{_text(node.right)}"
    if isinstance(node, expr.Grouping):
        return f"({_text(node.expression)})"
    if isinstance(node, expr.Call):
        return f"{_text(node.callee)}({', '.join(map(_text, node.args))})"
    if isinstance(node, expr.Assign):
        return f"{_text(node.name)} = {_text(node.value)}"
    if isinstance(node, expr.Literal):
        return repr(node.value)
    if getattr(node, "level", None) is not None:
        return f"{column_of(node)}[{_text(node.level)}]"
    return str(column_of(node))
