"""Scripts repeat their shared definitions word for word. To change one, change its source and copy it over."""

import ast
import difflib
import importlib

import pytest
from conftest import ROOT

import ellm_dqn_crafter
import ellm_dqn_housekeep

CRAFTER, HOUSEKEEP, RND = "ellm_dqn_crafter.py", "ellm_dqn_housekeep.py", "baselines/rnd_dqn.py"
OWN = "Args SCRIPT main"
# For each script: its sources, of which the first to define a name counts, and what differs from them on purpose.
SIBLINGS = {
    HOUSEKEEP: (
        [CRAFTER],
        f"{OWN} load_policy check_args make_envs TEMPLATES caption_transitions Goals GoalReward "
        "GoalReward.__init__ GoalReward.match_goals GoalReward.compute_rewards GoalReward.end_episodes "
        "Explorer.sample_goal_actions",
    ),
    RND: ([CRAFTER], f"{OWN} load_policy TextEncoder.__init__ build_inputs"),
    "baselines/apt_dqn.py": ([RND], f"{OWN} build_mlp Bonus Bonus.__init__ Bonus.forward"),
    "baselines/noveld_dqn.py": ([RND], f"{OWN} Bonus Bonus.__init__ Bonus.forward"),
    "baselines/ellm_learned_captioner.py": ([CRAFTER], f"{OWN} load_policy caption_transitions"),
    "finetune_guided.py": ([CRAFTER], f"{OWN} load_policy check_args make_envs"),
}
LINE_BUDGETS = {CRAFTER: 700, HOUSEKEEP: 700, "finetune_guided.py": 520, "baselines/ellm_learned_captioner.py": 850}
LINE_BUDGETS |= {f"baselines/{name}_dqn.py": 450 for name in ("rnd", "apt", "noveld")}
LINE_BUDGETS["examples/ellm_ppo_minigrid.py"] = 300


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


@pytest.mark.parametrize(("script", "budget"), LINE_BUDGETS.items())
def test_line_budgets(script, budget):
    line_count = len((ROOT / script).read_text("utf-8").splitlines())
    assert line_count <= budget, "If you are only experimenting, ignore this test."


@pytest.mark.parametrize("name", ["rnd_dqn", "apt_dqn", "noveld_dqn"])
def test_baselines_get_ellms_learner_settings(name):
    script = importlib.import_module(name)
    for ellm, defaults in ((ellm_dqn_crafter, {}), (ellm_dqn_housekeep, script.HOUSEKEEP_DEFAULTS)):
        settings, expected = vars(script.Args(**defaults)), vars(ellm.Args())
        shared = settings.keys() & expected.keys() - {"end_e", "idle_cost"}  # which are tuned for each reward
        assert {"gamma", "num_envs", "total_timesteps"} <= shared
        assert {key: settings[key] for key in shared} == {key: expected[key] for key in shared}
