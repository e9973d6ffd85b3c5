"""The commands, files, names and links that the docs show."""

import dataclasses
import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import tyro

import ellm_dqn_crafter as ellm
from ellm_envs.housekeep.env import HousekeepEnv
from ellm_utils.cli import validate_args
from ellm_utils.goals_file import read_scores

ROOT = Path(__file__).parents[1]
FILES = [
    ROOT / "README.md",
    *(
        path
        for pattern in ("docs/*.md", "*.py", "baselines/*.py", "examples/*.py", "tools/*.py")
        for path in ROOT.glob(pattern)
    ),
]
TEXT = "\n".join(path.read_text("utf-8") for path in sorted(FILES))
COMMANDS = re.findall(r"python (?:\w+/)?(?!my_)(\w+)\.py (?!--help)([^`#\n]*)", TEXT.replace("\\\n", ""))


@pytest.mark.parametrize(("name", "flags"), sorted(set(COMMANDS)))
def test_a_documented_command_is_accepted(name, flags):
    script = importlib.import_module(name)
    args = tyro.cli(script.Args, args=shlex.split(flags))  # it exits on a bad flag, and so do the checks
    if hasattr(script, "load_policy"):
        validate_args(dataclasses.replace(args, device="cpu"))
    if hasattr(script, "check_args"):
        script.check_args(args)


def test_the_documented_home(home_file):
    home_file.write_text(re.search(r"```toml(.*?)```", TEXT, re.DOTALL)[1])
    assert HousekeepEnv(str(home_file)).objects == ("mug",)


def test_the_documented_goals_file(goals_file):
    goals_file.write_text(re.search(r'```json(\s*{\s*"You.*?)```', TEXT, re.DOTALL)[1])
    facts = ["You see tree.", "You see crafting table.", "You have wood."]
    assert read_scores(goals_file, facts)["You see crafting table. You have wood."]["make wood pickaxe"] == 1


def test_the_diagram_names_functions_of_the_main_loop():
    names = re.findall(r'class="code"[^>]*>([\w.]+)<', (ROOT / "docs/figures/loop.svg").read_text("utf-8"))
    main_source = inspect.getsource(ellm.main)
    assert len(names) > 5 and [name for name in names if name not in main_source] == []


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([\w./-]*)#?([\w-]*)[)"]', page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], target
