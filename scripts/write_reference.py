"""Generate docs/reference.md from signatures, docstrings and hyperparameter declarations."""

import annotationlib
import dataclasses
import inspect
import itertools
import operator
import re
from collections.abc import Callable
from pathlib import Path

import jaxql
from jaxql import fields

REFERENCE_PATH = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
FUNCTION_NAMES = (
    "train",
    "make_task",
    "make_agent",
    "make_train",
    "evaluate_policy",
    "resume",
    "load",
    "evaluate",
    "rescore",
    "tune",
    "summary",
    "report",
    "optimality",
    "value_iteration",
    "watch",
    "export",
    "profile",
    "use_compile_cache",
    "environments",
    "q_update",
    "dqn_loss",
    "fewest_coins",
    "classic_coins",
    "trace_updates",
    "plots.curves",
    "plots.diagnostics",
    "plots.scores",
    "plots.sensitivity",
    "plots.profiles",
    "plots.values_on_map",
    "plots.distribution",
    "envs.FiniteMDP",
    "envs.GridWorld",
    "envs.from_gymnasium",
)
POLICY_METHOD_NAMES = ("act", "q_values", "distribution")

_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):((?:\n {4}.*)+)", re.M)
# The start of an entry, such as `    seeds: `, `    **settings: ` or `    low, high: `.
_ENTRY_PATTERN = re.compile(r"\n {4}([\w*]+(?:, [\w*]+)*): ")


def render_section(match: re.Match[str]) -> str:
    """Convert a Google-style docstring section to a Markdown list, with one line per entry."""
    title, body = match.groups()
    unnamed_text, *names_and_texts = _ENTRY_PATTERN.split(body)
    entries = [unnamed_text] if unnamed_text else []
    entries += [
        f"`{name}`: {text}" for name, text in itertools.batched(names_and_texts, 2, strict=True)
    ]
    return "\n".join([f"{title}:", *(f"- {' '.join(entry.split())}" for entry in entries)])


def render_docstring(documented_object: object) -> str:
    return _SECTION_PATTERN.sub(render_section, inspect.getdoc(documented_object) or "")


def render_function(name: str, function: Callable) -> str:
    """Return a heading, the signature without annotations, and the docstring."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"### {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{render_docstring(function)}"


def render_description(field: dataclasses.Field) -> str:
    description = field.metadata["help"].replace("|", r"\|")
    if choices := field.metadata.get("choices"):
        description += ": " + ", ".join(f"`{choice}`" for choice in choices)
    return description


def render_hyperparameter_table() -> str:
    """Return a table with a row for each hyperparameter, and each agent's default in a column."""
    fields_by_agent = {name: fields.get_fields(cls) for name, cls in jaxql.agents.AGENTS.items()}
    all_fields: dict[str, dataclasses.Field] = {}
    for agent_fields in reversed(fields_by_agent.values()):  # the first agent's description wins
        all_fields |= agent_fields
    header = ["Hyperparameter", *fields_by_agent, "Description"]
    rows = [header, ["---" for _ in header]]
    for name, field in all_fields.items():
        defaults = [
            fields.format_default(agent_fields[name]) if name in agent_fields else ""
            for agent_fields in fields_by_agent.values()
        ]
        rows.append([f"`{name}`", *defaults, render_description(field)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render_reference() -> str:
    """Return the text of docs/reference.md. Other pages link to its headings."""
    blocks = [
        "# Reference",
        "`make reference` generates this page from the source.",
        "## Settings",
        "Each hyperparameter is a keyword argument and a flag, and can be swept. "
        "These defaults are the `general` preset.",
        render_hyperparameter_table(),
        "## Functions",
        *(render_function(f"jaxql.{x}", operator.attrgetter(x)(jaxql)) for x in FUNCTION_NAMES),
        "## Tuning",
        render_docstring(jaxql.Tuning),
        "## Policy",
        render_docstring(jaxql.Policy),
        *(render_function(f"policy.{x}", getattr(jaxql.Policy, x)) for x in POLICY_METHOD_NAMES),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
