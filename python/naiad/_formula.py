"""Reduces a method's source to one expression, so that two methods can be proved the same.

Running or tracing a method shows only the branches that one call takes. Its source shows all.
"""

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable, Collection


class _Unsupported(Exception):
    """The method does more than compute a value."""


class _Evaluator(ast.NodeTransformer):
    """Replaces each local variable by the expression that it holds."""

    def __init__(self, method: Callable, argument: ast.expr, helpers: dict[str, Callable]) -> None:
        self._helpers = helpers
        self._unread: set[str] = set()
        try:
            # The code's own source: a decorator's wrapper must not pass for what it wraps.
            match ast.parse(textwrap.dedent(inspect.getsource(method.__code__))).body:
                case [
                    ast.FunctionDef(
                        args=ast.arguments(
                            posonlyargs=[],
                            args=[ast.arg(arg="self"), ast.arg(arg=parameter)],
                            vararg=None,
                            kwonlyargs=[],
                            kwarg=None,
                            defaults=[],
                        )
                    ) as function
                ]:
                    self._body = function.body
                    self._variables = {parameter: argument}
                case _:
                    raise _Unsupported
        except (AttributeError, OSError, SyntaxError) as error:
            raise _Unsupported from error

    def result(self) -> ast.expr:
        for statement in self._body:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._assign(name, self.visit(value))
                case ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=a), ast.Name(id=b)])]):
                    pair = self.visit(statement.value)
                    self._assign(a, ast.Subscript(pair, ast.Constant(0)))
                    self._assign(b, ast.Subscript(pair, ast.Constant(1)))
                case ast.If(
                    body=[ast.Assign(targets=[ast.Name() as target], value=value)], orelse=[]
                ):
                    choice = ast.IfExp(statement.test, value, target)
                    self._assign(target.id, self.visit(choice))
                case ast.Return(value=ast.expr() as value):
                    result = self.visit(value)
                    # A value that nothing reads can only be there for its side effects.
                    if not self._unread:
                        return result
                    break
                case _:
                    break
        raise _Unsupported

    def _assign(self, name: str, value: ast.expr) -> None:
        if name in self._unread:
            raise _Unsupported
        self._variables[name] = value
        self._unread.add(name)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self._unread.discard(node.id)
        return copy.deepcopy(self._variables.get(node.id, node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult):
            node.left, node.right = sorted((node.left, node.right), key=ast.unparse)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
                if name in self._helpers:
                    return _Evaluator(self._helpers[name], argument, {}).result()
        return node


def formula(owner: type, method: str, helpers: Collection[str] = ()) -> str | None:
    """The value of a method of one argument, with calls to `helpers` written out.

    `None` if its source is missing, or holds more than assignments and a return.
    """
    functions = {name: getattr(owner, name) for name in helpers}
    try:
        evaluator = _Evaluator(getattr(owner, method), ast.Name("<input>"), functions)
        return ast.unparse(evaluator.result())
    except _Unsupported:
        return None
