"""Rules about the package's structure: import order, and the storage schema's completeness."""

import ast
import dataclasses
import re
from pathlib import Path

import jax
import pytest
from helpers import ROOT, make_cycle_mdp, make_env_task

import jaxql
from jaxql.storage import schema

PACKAGE_DIRECTORY = ROOT / "jaxql"
SCHEMA_PATH = PACKAGE_DIRECTORY / "storage" / "schema.py"

# A layer may import only itself and the layers before it.
LAYERS = """errors storage.schema formatting parsing fields xla hyperparameters components envs
agents training experiment storage runner analysis session tuning api classic profiling cli
__init__ __main__""".split()  # noqa: SIM905
# The command line may import these layers, and otherwise only the names in `jaxql.__all__`.
CLI_LAYERS = {"cli", "errors", "storage.schema", "formatting", "parsing", "fields"}

FILE_NAME_PATTERN = re.compile(r"(\S*/)?[\w*{}-]+\.(npz|json|toml|csv|png)")


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def render_string(node):
    """Return the text of a string literal, with `{}` for each f-string field, or else None."""
    if isinstance(node, ast.JoinedStr):
        return "".join(render_string(part) or "{}" for part in node.values)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return None


def iter_imported_names(source, module_name):
    """Yield the dotted names that `source` imports, or reads as attributes of `jaxql`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parts = module_name.split(".")[:-level] if level else []
                if module:
                    parts.append(module)
                yield from (".".join([*parts, alias.name]) for alias in aliases)
            case ast.Call(func=function, args=[argument, *_]):
                if ast.unparse(function).endswith("import_module") and render_string(argument):
                    yield render_string(argument)
            case ast.Attribute(value=ast.Name(id="jaxql"), attr=attribute):
                yield f"jaxql.{attribute}"


def read_public_names():
    """Map each name that `jaxql` exports to its dotted name in the module that defines it."""
    names = iter_imported_names((PACKAGE_DIRECTORY / "__init__.pyi").read_text(), "jaxql.__init__")
    return {name.rpartition(".")[2]: name for name in names}


PUBLIC_NAMES = read_public_names()


def get_layer(dotted_name):
    if f"{dotted_name}.".startswith("jaxql.storage.schema."):
        return "storage.schema"
    name = dotted_name.split(".")[1]
    return name if name in LAYERS else get_layer(PUBLIC_NAMES[name])


def find_forbidden_imports(source, module_name):
    layer, forbidden_names = get_layer(module_name), []
    for name in iter_imported_names(source, module_name):
        if not name.startswith("jaxql.") or name in ("jaxql.__version__", "jaxql.__file__"):
            continue
        if layer == "cli":
            is_allowed = get_layer(name) in CLI_LAYERS or name.split(".")[1] in jaxql.__all__
        else:
            is_allowed = LAYERS.index(get_layer(name)) <= LAYERS.index(layer)
        if not is_allowed:
            forbidden_names.append(name)
    return forbidden_names


def test_imports_follow_layer_order():
    paths = list(PACKAGE_DIRECTORY.rglob("*.py"))
    assert {get_layer(get_module_name(path)) for path in paths} == set(LAYERS)
    violations = [
        f"{get_module_name(path)} imports {name}"
        for path in paths
        for name in find_forbidden_imports(path.read_text("utf-8"), get_module_name(path))
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("module_name", "source"),
    [
        ("jaxql.envs.task", "import jaxql.runner.plan"),
        ("jaxql.envs.task", "import os, jaxql.runner.plan as plan"),
        ("jaxql.envs.task", "from jaxql.runner.plan import Plan"),
        ("jaxql.envs.task", "from jaxql import runner"),
        ("jaxql.envs.task", "from ..runner import plan"),
        ("jaxql.envs.task", "import jaxql\njaxql.train()"),
        ("jaxql.envs.task", "importlib.import_module('jaxql.runner.plan')"),
        ("jaxql.envs.task", "import_module(f'jaxql.runner.{name}')"),
        ("jaxql.envs.task", "from jaxql.storage import schema, files"),
        ("jaxql.storage.schema", "from jaxql.formatting import format_count"),
        ("jaxql.cli.train", "from jaxql.runner import plan"),
    ],
)
def test_import_check_detects_violation(module_name, source):
    assert len(find_forbidden_imports(source, module_name)) == 1


def find_file_names(path):
    strings = map(render_string, ast.walk(ast.parse(path.read_text("utf-8"))))
    return [text for text in strings if text and FILE_NAME_PATTERN.fullmatch(text)]


def test_file_names_appear_only_in_schema():
    file_names = {path: find_file_names(path) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert {"run.json", "batch-{}.npz"} <= set(file_names.pop(SCHEMA_PATH))
    assert {get_module_name(path): names for path, names in file_names.items() if names} == {}


def test_file_name_check_detects_f_string():
    path = Path("module.py")
    path.write_text("save(f'{directory}/{kind}-{run:06}.npz', help='writes runs.csv')")
    assert find_file_names(path) == ["{}/{}-{}.npz"]


def iter_node_types(node):
    """Yield the type of every node in a pytree."""
    yield type(node)
    for child in jax.tree.leaves(node, is_leaf=lambda x: x is not node):
        if child is not node:
            yield from iter_node_types(child)


def get_field_names(node_type):
    if dataclasses.is_dataclass(node_type):
        return {field.name for field in dataclasses.fields(node_type)}
    return set(node_type._fields)


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (jaxql.Tabular(n_step=3, planning_steps=2), "Coins"),
        (jaxql.Tabular(rule="sarsa", trace_decay=0.5), "Grid"),
        (jaxql.Tabular(rule="double_q"), make_cycle_mdp()),
        (jaxql.DQN(prioritized=True, head="categorical", normalize_observations=True), "CartPole"),
        (jaxql.DQN(), "gymnasium:CartPole-v1"),
        (jaxql.PQN(recurrent=True), "WindyGridworld"),
        pytest.param(jaxql.PQN(), "pgx:2048", marks=pytest.mark.slow),
        pytest.param(jaxql.PQN(), "jumanji:Snake-v1", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_schema_lists_fields_of_state_nodes(agent, env):
    if env in ("pgx:2048", "jumanji:Snake-v1"):
        pytest.importorskip(env.partition(":")[0])
    task = agent.adapt_task(make_env_task(env))
    state = jax.eval_shape(lambda key: agent.init(task, key), jax.random.key(0))
    node_types = {cls for cls in iter_node_types(state) if cls.__module__.startswith("jaxql.")}
    assert type(state) in node_types
    for node_type in node_types:
        file_keys = schema.NODE_KEYS[node_type.__name__]
        assert set(file_keys) == get_field_names(node_type), node_type
        assert len(set(file_keys.values())) == len(file_keys), node_type
