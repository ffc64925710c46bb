import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT

from jaxql.experiment.resolve import resolve_request
from jaxql.storage import config_file

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    ["environments extending", "pure-functions", "results", "textbook", "training", "tutorial"],
)
def test_python_examples_run(pages):
    code = [
        x for page in pages.split() for x in read_code_blocks(ROOT / f"docs/{page}.md", "python")
    ]
    assert code
    exec("\n".join(code), {"__name__": "__main__"})


@pytest.mark.slow
def test_readme_pure_trainer_learns_at_usable_learning_rate():
    namespace = {"__name__": "__main__"}
    exec(read_code_blocks(ROOT / "README.md", "python")[0], namespace)
    returns = namespace["returns"]
    assert returns.shape == (3, 8) and returns[0].mean() < 300 < 475 < returns[-1].mean()


@pytest.mark.slow
def test_readme_shop_learns_near_optimal_policy():
    code, namespace = read_code_blocks(ROOT / "README.md", "python")[1], {"__name__": "__main__"}
    exec(code.replace("seeds=4", "seeds=1"), namespace)
    result = namespace["result"]
    assert 18_500 < result.final_returns[0] < 19_800  # the optimum is 19,308
    assert result.policy()([0, 0]) > 0 == result.policy()([150, 50])


def test_reference_matches_source():
    expected = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["render_reference"]()
    assert expected == (ROOT / "docs/reference.md").read_text("utf-8"), "run: make reference"


@pytest.mark.slow
def test_tutorial_output_matches_commands(cli):
    transcripts = [
        b for b in read_code_blocks(ROOT / "docs/tutorial.md", "console") if b.startswith("$ jaxql")
    ]
    assert transcripts
    for block in transcripts:
        command, *expected_lines = block.splitlines()
        actual_lines = cli(*shlex.split(command)[2:]).splitlines()
        assert set(expected_lines) - {"..."} <= set(actual_lines), command


def test_config_example_is_valid():
    (text,) = read_code_blocks(ROOT / "docs/training.md", "toml")
    Path("example.toml").write_text(text)
    experiment = resolve_request(config_file.read_config(Path("example.toml"))[0])
    assert (experiment.num_runs, experiment.steps) == (256, tomllib.loads(text)["steps"])


@pytest.mark.slow
def test_custom_env_example_runs_from_command_line(cli):
    source = read_code_blocks(ROOT / "docs/environments.md", "python")[1]
    Path("doors.py").write_text(source[: source.index("result =")])
    options = "--env", "doors:Doors", "--json"
    trained = cli("train", "tabular", *options, "--seeds", 1, "--steps", 5000, "--out", "run")
    assert trained["runs"][0]["final_return"] == 10
    assert "pass it again" in cli("evaluate", "run", status=2)
    assert cli("evaluate", "run", *options, "--episodes", 32)["groups"][0]["mean"] == 10


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
