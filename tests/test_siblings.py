"""Scripts repeat their shared definitions word for word. To change one, change its source and copy it over."""

import ast
import collections
import difflib
import importlib
import re
import tokenize
from pathlib import Path

import pytest
from conftest import ROOT

import ellm_dqn_crafter
import ellm_dqn_housekeep
from ellm_utils.identity import hash_script
from ellm_utils.migration.headers import is_released_script

CRAFTER, HOUSEKEEP, RND = "ellm_dqn_crafter.py", "ellm_dqn_housekeep.py", "baselines/rnd_dqn.py"
PAPER = "baselines/ellm_paper_dqn.py"
OWN = "Args main"
AGENT = "Agent.__init__ Agent.__call__ load_policy make_envs"
# For each script: its sources, of which the first to define a name counts, and what differs from them on purpose.
SIBLINGS = {
    HOUSEKEEP: (
        [CRAFTER],
        f"{OWN} {AGENT} check_args caption_transitions suggest_goals Goals GoalReward GoalReward.__init__ "
        "GoalMatcher.match "
        "GoalReward.compute_rewards GoalReward.end_episodes sample_aimed_actions Agent.build_inputs",
    ),
    RND: ([HOUSEKEEP], f"{OWN} Agent.__init__ Agent.__call__ Agent.build_inputs make_envs caption_transitions"),
    "baselines/apt_dqn.py": ([RND], f"{OWN} build_mlp Bonus Bonus.__init__ Bonus.forward"),
    "baselines/noveld_dqn.py": ([RND], f"{OWN} Bonus Bonus.__init__ Bonus.forward"),
    "baselines/ellm_learned_captioner.py": ([CRAFTER], f"{OWN} Agent.__init__ load_policy make_envs"),
    "finetune_guided.py": (
        [HOUSEKEEP],
        f"{OWN} {AGENT} Agent Agent.encode_goals check_args ReplayBuffer.insert_rare_steps",
    ),
    PAPER: (
        [CRAFTER],
        f"{OWN} make_envs GoalMatcher.match CHAT_PROMPT CHAT_EXAMPLES generate_goals suggest_goals GoalReward.__init__ "
        "GoalReward.filter_goals GoalReward.compute_rewards Inputs QNetwork QNetwork.__init__ QNetwork.forward "
        "ReplayBuffer ReplayBuffer.sample update_q_network Agent.__init__ Agent.build_inputs Agent.__call__",
    ),
}
TOKEN_BUDGETS = {CRAFTER: 5500, HOUSEKEEP: 6000, "finetune_guided.py": 4800, PAPER: 3000}
TOKEN_BUDGETS |= {f"baselines/{name}_dqn.py": 4300 for name in ("rnd", "apt", "noveld")}
TOKEN_BUDGETS["baselines/ellm_learned_captioner.py"] = 7400
EXTENSIONS = [ROOT / "examples/ellm_goal_renewal.py", ROOT / "examples/ellm_blind_spots.py"]
LAYOUT_TOKENS = {"COMMENT", "NL", "NEWLINE", "INDENT", "DEDENT", "ENCODING", "ENDMARKER"}


def read_definitions(script):
    """The text of each constant, function, method, and class less its methods."""
    source, found = (ROOT / script).read_text("utf-8"), {}
    lines = source.splitlines()

    def get_text(node, end):
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[start - 1 : end]).rstrip() + "\n"

    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            found[name] = found.get(name, "") + get_text(node, node.end_lineno)
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = get_text(node, node.end_lineno)
        elif isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
            found[node.name] = get_text(node, max(part.end_lineno for part in node.body if part not in methods))
            found |= {f"{node.name}.{method.name}": get_text(method, method.end_lineno) for method in methods}
    return found


def build_patch(script, replacements):
    old = new = (ROOT / script).read_text("utf-8")
    for copy, original in replacements:
        new = new.replace(copy, original)
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{script}", f"b/{script}"))


@pytest.mark.parametrize("script", SIBLINGS)
def test_shared_definitions_are_identical(script):
    sources, own_names = SIBLINGS[script]
    originals = {name: text for source in reversed(sources) for name, text in read_definitions(source).items()}
    copies = read_definitions(script)
    different = {name for name in copies.keys() & originals.keys() if copies[name] != originals[name]}
    if stale := sorted(different - set(own_names.split())):
        pytest.fail(
            f"{', '.join(stale)} in {script} differ from {sources[0]}. If you only experiment, ignore this test.\n"
            "To bring the copy up to date, give this patch to `git apply`:\n\n"
            + build_patch(script, [(copies[name], originals[name]) for name in stale]),
            pytrace=False,
        )
    assert different == set(own_names.split())


def test_fine_tuning_has_a_copy_of_housekeeps_goals_and_memory():
    names = {"list_goals", "mark_targets", "encode_memory", "locate_nearest_targets"}
    assert names <= read_definitions("finetune_guided.py").keys() & read_definitions(HOUSEKEEP).keys()


def count_tokens_by_line(script):
    """Comments and layout are free, and a string is one token. Python 3.12 splits an f-string into several."""
    counts, depth = collections.Counter(), 0
    with (ROOT / script).open("rb") as file:
        for token in tokenize.tokenize(file.readline):
            kind = tokenize.tok_name[token.type]
            if depth == 0 and kind not in LAYOUT_TOKENS:
                counts[token.start[0]] += 1
            depth += (kind == "FSTRING_START") - (kind == "FSTRING_END")
    return counts


@pytest.mark.parametrize(("script", "budget"), TOKEN_BUDGETS.items())
def test_token_budgets(script, budget):
    counts, message = count_tokens_by_line(script), "If you are only experimenting, ignore this test."
    assert counts.total() <= budget, message
    assert counts.total() / len(counts) <= 10.5, message
    assert sum(count >= 30 for count in counts.values()) <= 6, message


def test_the_plumbing_names_no_script_outside_its_migration():
    names = {Path(script).stem for script in TOKEN_BUDGETS}
    for path in (ROOT / "ellm_utils").glob("*.py"):
        assert not names & set(re.findall(r"\w+", path.read_text("utf-8"))), path


@pytest.mark.parametrize("path", [*map(ROOT.joinpath, TOKEN_BUDGETS), *EXTENSIONS], ids=lambda path: path.stem)
def test_later_releases_will_load_the_agents_of_todays_scripts(path):
    advice = f"Before a release, add {hash_script(path)} to RELEASED_SCRIPTS. If you only experiment, ignore this test."
    assert is_released_script(path.stem, hash_script(path)), advice


@pytest.mark.parametrize("name", ["rnd_dqn", "apt_dqn", "noveld_dqn"])
def test_baselines_get_ellms_learner_settings(name):
    script = importlib.import_module(name)
    for ellm, defaults in ((ellm_dqn_crafter, {}), (ellm_dqn_housekeep, script.HOUSEKEEP_DEFAULTS)):
        settings, expected = vars(script.Args(**defaults)), vars(ellm.Args())
        shared = settings.keys() & expected.keys() - {"end_e", "idle_cost"}  # which are tuned for each reward
        assert {"gamma", "num_envs", "total_timesteps"} <= shared
        assert {key: settings[key] for key in shared} == {key: expected[key] for key in shared}
