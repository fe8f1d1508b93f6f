"""Jinja's sandbox, with every loop round and every value that a template makes put on a budget."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from sglang_scheduler.text._budget import Budget, LimitError

_MAX_SOURCE_CHARS = 256 << 10
# The budget is unset while compiling, so Jinja's attempts to work out constants fail and wait.
BUDGET: ContextVar[Budget] = ContextVar("budget")


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Charges each operator, call and filter to the `BUDGET` of the thread that renders."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        offered = {**self.filters, **filters}
        self.filters = {name: _metered(name, each) for name, each in offered.items()}
        self.filters["_charge"] = lambda value: BUDGET.get().charge(value)
        self.globals["namespace"] = _Namespace
        self.globals["range"] = _range
        del self.globals["lipsum"]

    def bounded(self, source: str) -> jinja2.Template:
        """Compile a template for `render`."""
        if len(source) > _MAX_SOURCE_CHARS:
            raise LimitError(f"is longer than {_MAX_SOURCE_CHARS} characters")
        tree = _Meter().visit(self.parse(source))
        return self.from_string(tree.set_lineno(1).set_environment(self))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = BUDGET.get()
        budget.before_operator(operator, left, right)
        result = super().call_binop(context, operator, left, right)
        if isinstance(result, int):
            budget.allow_bits(result.bit_length())
        return budget.charge(result)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = BUDGET.get()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
            given = [v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")]
            budget.before_call(method.__name__, subject, [*args, *given])
        return budget.charge(super().call(context, function, *args, **kwargs))

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        budget, kept, chars = BUDGET.get(), [], 0
        for piece in pieces:
            budget.allow(chars := chars + len(piece))
            kept.append(piece)
        return "".join(kept)


def render(template: jinja2.Template, values: Mapping[str, object]) -> str:
    token = BUDGET.set(Budget())
    try:
        return template.render(values)
    except RecursionError:
        raise LimitError("recurses too deeply") from None
    finally:
        BUDGET.reset(token)


def _range(*bounds: int) -> range:
    try:
        return jinja2.sandbox.safe_range(*bounds)
    except OverflowError:
        raise LimitError(f"makes a range of more than {jinja2.sandbox.MAX_RANGE} numbers") from None


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # The sandbox would read it back as undefined.
            raise ValueError(f"a namespace cannot hold {name}, which begins with an underscore")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        """Hide the content, which can grow after a list with the namespace in it was measured."""
        return "<Namespace>"


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja then puts a context first.

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget, subject, rest = BUDGET.get(), args[start], args[start + 1 :]
        given = [*rest, *kwargs.values()]
        if name == "join":
            subject = budget.charge(list(subject))
            for separator in given:
                budget.before_call(name, separator, [subject])
        elif name == "sum":
            subject = _stepped(subject, budget)  # Adding up lists takes quadratic time.
        else:
            budget.before_call(name, subject, given)
        result = function(*args[:start], subject, *rest, **kwargs)
        is_lazy = isinstance(result, GeneratorType)  # Its work is still to come.
        return _stepped(result, budget) if is_lazy else budget.charge(result)

    return metered


def _stepped(items: Iterable[Any], budget: Budget) -> Iterator[Any]:
    for item in items:
        budget.step()
        yield item


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class _Meter(jinja2.visitor.NodeTransformer):
    """Sends what the sandbox has no hook for through a filter."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("_charge", nodes.Const(None))))
                node.test = node.test and _through("_charge", node.test)
            case nodes.Output():
                node.nodes = [_through("string", each) for each in node.nodes]
            case nodes.Concat():
                return _through("join", nodes.List(node.nodes))
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Tuple(ctx="load")
                | nodes.Getitem(arg=nodes.Slice())
            ):
                return _through("_charge", node)
        return node
