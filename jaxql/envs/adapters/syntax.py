"""Hashes the syntax tree of a loaded function, after verifying that its source is current."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType

from jaxql.xla.digest import compute_digest

type Sources = dict[str, set[str]]  # the versions of the text of each file or notebook cell
type _FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_sources: Sources = {}


def export_sources() -> Sources:
    """Return the source code that this process has hashed, for `import_sources` in another."""
    return copy.deepcopy(_sources)


def import_sources(sources: Sources) -> None:
    """Make `sources` available to `hash_function`, in addition to the files on disk."""
    for filename, texts in sources.items():
        _sources.setdefault(filename, set()).update(texts)


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all code objects that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def _strip_positions(code: CodeType) -> CodeType:
    constants = [_strip_positions(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))


@functools.lru_cache(maxsize=64)
def _compile_source(text: str, flags: int) -> tuple[ast.Module, dict[CodeType, CodeType]]:
    """Return the syntax tree of `text`, and its code objects by their form without positions."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        # A notebook compiles each statement separately, which can give other bytecode.
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        modules = [compile(unit, "<source>", "exec", flags, dont_inherit=True) for unit in units]
    return tree, {_strip_positions(x): x for module in modules for x in iter_code_objects(module)}


def _is_source_of(node: _FunctionNode, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = min(x.lineno for x in (node, *node.decorator_list))
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    # A line may have several lambdas. Each returns from the position of its body.
    body = node.body
    position = body.lineno, body.end_lineno, body.col_offset, body.end_col_offset
    is_on_line = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    return is_on_line and position in code.co_positions()


def _find_node(code: CodeType, text: str) -> _FunctionNode | None:
    """Return the definition in `text` that compiles to `code`, or None."""
    try:
        tree, code_objects = _compile_source(
            text, code.co_flags & __future__.annotations.compiler_flag
        )
    except SyntaxError, ValueError:
        return None
    if compiled := code_objects.get(_strip_positions(code)):
        for node in ast.walk(tree):
            function_types = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
            if isinstance(node, function_types) and _is_source_of(node, compiled):
                return node
    return None


def _normalize_function(function: _FunctionNode, external_names: Sequence[str]) -> str:
    """Return the parameters and the body of `function`, without docstrings or annotations."""
    function = copy.deepcopy(function)
    function.args.defaults, function.args.kw_defaults = [], []
    body = function.body if isinstance(function.body, list) else [ast.Return(function.body)]
    module = ast.Module([*body], [])
    for node in (*ast.walk(function.args), *ast.walk(module)):
        if isinstance(node, ast.Name) and node.id in external_names:
            node.id = f"<{external_names.index(node.id)}>"
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.dump(function.args) + ast.dump(module)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def hash_function(code: CodeType, external_names: Sequence[str]) -> str | None:
    """Hash a function's syntax tree, or return None if no available source compiles to `code`.

    The hash omits comments, docstrings, positions and the function's name. The caller must hash the
    values of default arguments and of `external_names`, the globals and closure variables. Those
    count here only by index, so renaming a class that the function refers to has no effect.
    """
    filename = code.co_filename
    linecache.checkcache(filename)
    for text in ("".join(linecache.getlines(filename)), *sorted(_sources.get(filename, ()))):
        if node := _find_node(code, text):
            import_sources({filename: {text}})
            return compute_digest(_normalize_function(node, external_names))
    return None
