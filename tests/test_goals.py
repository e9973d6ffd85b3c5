"""Captions, goals, goals.json and the reward on Crafter."""

import json
import re

import ellm_blind_spots
import ellm_goal_renewal
import numpy as np
import pytest
from conftest import (
    GOALS,
    ROOT,
    assert_resume_changes_nothing,
    build_agent,
    get_exit_message,
    set_faced_cell,
    set_up_state,
    step_by_name,
)

import ellm_dqn_crafter as ellm
from ellm_envs.audit import GoalAudit
from ellm_envs.controls import shuffle_goals
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter.state import COW
from ellm_envs.crafter_names import NOUNS, PHRASES, SUBJECTS
from ellm_utils.agent import load_agent
from ellm_utils.goals_file import GoalTable, read_scores

FACTS = [ellm.TEMPLATES[kind].format(name) for kind, names in SUBJECTS.items() for name in names]


def caption_action(envs, name):
    return ellm.caption_transitions(step_by_name(envs, name)[4]["final_info"])[0]


def suggest_goals(agent, info):
    return ellm.suggest_goals(agent, ellm.caption_states(info, SUBJECTS), info)[0]


def collect_rewards(args, *actions, **state):
    """The rewards of these actions in one episode, each taken from the same state."""
    agent, rewards = build_agent(args), []
    for action in actions:
        goals = agent.goal_reward.filter_goals([suggest_goals(agent, set_up_state(agent.envs, **state))])
        info = step_by_name(agent.envs, action)[4]
        captions = ellm.caption_transitions(info)
        rewards += agent.goal_reward.compute_rewards(goals, captions).tolist()
        agent.goal_reward.mark_achieved(captions, info)
    return rewards


def mark_achieved(goal_reward, caption, aimed):
    goal_reward.mark_achieved([caption], {"action": {"aimed": [aimed]}})


def test_state_caption():
    info = set_up_state(CrafterVectorEnv(), "water", sapling=2, wood_sword=1, drink=8)
    expected = "You see water. You face water. You have plant. You have wood sword. You feel thirsty."
    assert " ".join(ellm.caption_states(info, SUBJECTS)[0][-5:]) == expected


@pytest.mark.parametrize(
    ("state", "action", "is_captioned"),
    [
        (dict(faced="tree"), "chop tree", True),
        (dict(faced="tree"), "eat tree", True),  # nonsense, aimed
        (dict(faced="tree"), "eat zombie", False),  # nonsense, not aimed
        (dict(faced="grass", stone=1, wood_pickaxe=1), "mine stone", False),
        (dict(faced="stone"), "mine stone", False),  # no pickaxe
        (dict(faced="stone", wood_pickaxe=1), "mine stone", True),
        (dict(creature=COW), "eat cow", True),
        (dict(wood=1), "make wood sword", False),  # no table
        (dict(faced="table", wood=1), "make wood sword", True),
        (dict(), "sleep", False),  # not tired
        (dict(energy=3), "sleep", True),
        (dict(), "move_left", False),
    ],
)
def test_transition_caption(state, action, is_captioned):
    envs = CrafterVectorEnv()
    set_up_state(envs, **state)
    assert caption_action(envs, action) == (action if is_captioned else None)


def test_actions_during_sleep_have_no_caption():
    envs = CrafterVectorEnv()
    set_up_state(envs, "tree", energy=3)
    step_by_name(envs, "sleep")
    assert [caption_action(envs, action) for action in ("sleep", "eat tree", "chop tree")] == [None] * 3


def test_stock_actions_get_the_same_captions():
    envs = CrafterVectorEnv(actions="stock")
    set_up_state(envs, "tree")
    assert [caption_action(envs, action) for action in ("do", "place_table")] == ["chop tree", "place crafting table"]


@pytest.mark.parametrize(
    ("noise", "expected"),
    [({}, [1, 0, 0]), (dict(false_negatives=0.3), [0.7, 0, 0]), (dict(false_positives=0.2), [1, 0.2, 0])],
)
def test_caption_noise(noise, expected):
    envs, rates = ellm.make_envs(ellm.Args(**noise), 300), []
    envs.reset(seed=0)
    for name in ("eat tree", "mine stone", "noop"):
        for game in envs.games:
            set_faced_cell(game, "tree")
        info = envs.step(np.full(300, envs.action_names.index(name)))[4]["final_info"]
        rates.append(np.mean([caption == name for caption in ellm.caption_transitions(info)]))
    assert rates == pytest.approx(expected, abs=0.07 * bool(noise))


def test_the_projection_keeps_similar_sentences_similar(make_args):
    encoder = build_agent(make_args()).caption_encoder
    texts = "You see cow.", "You face cow.", "You see iron.", "You see a cow nearby."  # the last is not in FACTS
    features = encoder.encode_sums([(text,) for text in texts])
    cosines = features @ features[0] / np.linalg.norm(features, axis=1) / np.linalg.norm(features[0])
    assert cosines[1] > 0.6 and cosines[2] < 0.3 and cosines[3] > 0.8


def test_a_captions_features_are_the_sum_of_its_sentences(make_args):
    encoder = build_agent(make_args()).caption_encoder
    (cow,) = encoder.encode_sums([("You see cow.",)])
    both, empty, night = encoder.encode_sums([("It is night.", "You see cow."), (), ("It is night.",)])
    assert both == pytest.approx(night + cow) and night.any() and not empty.any()


def test_prompts_name_nothing_from_the_game():
    prompts = [value for name, value in vars(ellm).items() if name.endswith(("_PROMPT", "_EXAMPLES", "_QUESTION"))]
    assert len(prompts) >= 4
    assert not set(re.findall(r"[a-z]+", json.dumps(prompts).replace("\\n", " ").lower())) & set(
        " ".join(NOUNS).split()
    )


def test_goals_follow_the_facts_and_only_the_oracle_reads_the_truth(make_args):
    info = set_up_state(CrafterVectorEnv(), "tree", wood=1)
    assert "place crafting table" in suggest_goals(build_agent(make_args(goals="oracle", goals_file=None)), info)
    del info["truth"]
    assert suggest_goals(build_agent(make_args()), info) == {
        "chop grass": 0.5,
        "chop tree": 1,
        "make crafting table": 1,
    }
    assert "eat grass" in suggest_goals(build_agent(make_args(min_score=0.01)), info)
    assert len(suggest_goals(build_agent(make_args(goals="novelty", goals_file=None)), info)) == 134


def test_shuffling_replaces_free_text_goals_too_and_differs_by_seed():
    original = read_scores(ROOT / "results/generated/per-fact.json", FACTS)
    tables = [dict(original) for _ in range(3)]
    for table, seed in zip(tables, (1, 1, 2)):
        shuffle_goals(table, PHRASES, seed)
    pairs = {pair for fact in original for pair in zip(original[fact], tables[0][fact], strict=True)}
    assert len(pairs) == len(dict(pairs)) > 90 and sum(old == new for old, new in pairs) <= 3
    assert tables[0] == tables[1] != tables[2]


def test_a_shuffled_run_keeps_its_permutation_and_its_seeds_are_pooled(make_args):
    summaries = [ellm.main(make_args(str(seed), shuffle_scores=True, seed=seed, total_timesteps=4)) for seed in (1, 2)]
    assert summaries[0]["identity"] == summaries[1]["identity"]
    first, second = (load_agent(make_args("1").run_dir, seed=seed) for seed in (1, 5))
    assert first.policy.scores == second.policy.scores != GOALS


def test_an_entry_with_two_facts_needs_both(make_args, goals_file):
    goals_file.write_text('{"You have wood. You see crafting table.": {"make wood sword": 1}}')
    assert suggest_goals(build_agent(make_args()), set_up_state(CrafterVectorEnv(), wood=1)) == {}
    assert suggest_goals(build_agent(make_args()), set_up_state(CrafterVectorEnv(), "table", wood=1)) == {
        "make wood sword": 1
    }


def test_an_entry_for_the_whole_caption_is_used_alone():
    table = GoalTable({"You see tree.": {"chop tree": 1}, "You see tree. You face tree.": {"eat tree": 1}})
    assert list(table.look_up(("You see tree.", "You face tree."), 0.25)) == ["eat tree"]
    assert list(table.look_up(("You see cow.", "You see tree.", "You face tree."), 0.25)) == ["chop tree", "eat tree"]


def test_the_more_specific_entry_wins_and_equally_specific_ones_give_their_highest_score():
    table = GoalTable({"You have wood.": {"make crafting table": 1}, "You see grass.": {"make crafting table": 0.1}})
    table["You have wood. You see crafting table."] = {"make crafting table": 0}
    assert table.look_up(("You see grass.", "You have wood."), 0.25) == {"make crafting table": 1}
    assert table.look_up(("You see crafting table.", "You see grass.", "You have wood."), 0.25) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_goals_file_as_people_save_it(goals_file, encoding):
    text = goals_file.read_text().upper().replace("\n", "\r\n\r\n").replace('TREE."', 'TREE "')
    goals_file.write_bytes(text.encode(encoding))
    assert read_scores(goals_file, FACTS) == GOALS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"You see tree.": {"chop tree": 1,}}', "line 1"),
        ('["chop tree"]', "expected"),
        ('{"You see tre.": {"chop tree": 1}}', "You see tre."),
        ('{"You see tree.": {"chop tree": "high"}}', "number from 0 to 1"),
        ('{"You see tree.": {"chop tree": NaN}}', "number from 0 to 1"),
        ('{"You see tree.": {"chop tree": 1}, "you see tree": {"chop tree": 0}}', "two scores"),
        ('{"You see tree.": {"write a poem": 1, "chop tree": 0}}', "no usable goal"),
        ("{}", "no usable goal"),
    ],
)
def test_a_bad_goals_file_is_refused(make_args, goals_file, text, cause):
    goals_file.write_text(text)
    assert cause in get_exit_message(make_args())


@pytest.mark.parametrize(
    ("goal", "caption", "pays"),
    [
        ("chop tree", "chop tree", True),
        ("chop trees", "chop tree", True),
        ("craft a wood pickaxe", "make wood pickaxe", True),
        ("make wood sword", "make wood pickaxe", False),
        ("make stone sword", "make iron sword", False),
        ("place furnace", "make furnace", False),
    ],
)
def test_the_reward_is_the_pretrained_encoders_cosine_above_the_threshold(make_args, goal, caption, pays):
    agent = build_agent(make_args())
    cosine = np.dot(*agent.matcher.encoder.embed([goal, caption]))
    (reward,) = agent.goal_reward.compute_rewards(agent.goal_reward.filter_goals([{"sleep": 1, goal: 1}]), [caption])
    assert reward == pytest.approx(cosine if pays else 0, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(repeats=0), [1, 0, 0, 0]),
        (dict(repeats=2, repeat_reward=0.25), [1, 0.25, 0.25, 0]),
        (dict(once_per_episode=False), [1, 1, 1, 1]),
    ],
)
def test_repeats(make_args, settings, expected):
    assert collect_rewards(make_args(**settings), *["chop tree"] * 4, faced="tree") == expected


def test_placing_pays_no_repeat_under_either_name(make_args):
    assert collect_rewards(make_args(), "make crafting table", "place crafting table", wood=2) == [1, 0]


def test_only_suggested_goals_pay(make_args):
    actions = "eat tree", "mine stone", "chop tree"
    assert collect_rewards(make_args(), *actions, faced="tree") == [0, 0, 1]
    assert collect_rewards(make_args(goals="novelty", goals_file=None), *actions, faced="tree") == [1, 0, 1]


def test_similar_nonsense_does_not_restore_an_achieved_goal(make_args):
    goal_reward, goals = build_agent(make_args(threshold=0.85)).goal_reward, [{"place furnace": 1}]
    assert goal_reward.filter_goals(goals) == goals
    for caption, aimed in (("place furnace", False), ("make furnace", True)):
        mark_achieved(goal_reward, caption, aimed)
        assert goal_reward.filter_goals(goals) == [{}]


def test_a_new_episode_restores_goals_and_rare_ones_earn_more(make_args):
    goal_reward, goals = build_agent(make_args()).goal_reward, [{"chop tree": 1, "eat cow": 1}]
    goal_reward.filter_goals(goals)
    mark_achieved(goal_reward, "chop tree", False)
    goal_reward.end_episodes(np.array([True]))
    assert goal_reward.filter_goals(goals) == goals
    rewards = goal_reward.compute_rewards(goals * 2, ["chop tree", "eat cow"])
    assert rewards == pytest.approx([1, (0.05 + 0.95 * 0.99) ** -0.5])


@pytest.mark.parametrize("hidden", ["caption_input", "goal_input"])
def test_an_input_can_be_hidden_from_the_policy(make_args, hidden):
    agent = build_agent(args := make_args(**{hidden: False}))
    inputs = agent.build_inputs(np.zeros((1, 80), np.uint8), [("You see tree.",)], [{"chop tree": 1}])
    caption, goals = np.split(inputs.text[0], 2)
    assert (caption.any(), goals.any()) == (args.caption_input, args.goal_input)


def test_the_audit_counts_suggestions_rewards_and_agreement_with_the_oracle(make_args):
    audit, goals = GoalAudit(build_agent(make_args()), PHRASES), ["chop trees", "eat tree", "mine diamond"]
    feasible = np.isin(PHRASES, ["chop tree", "chop grass"])
    for reward in (1, 0):
        audit.record([goals], {"truth": {"feasible": [feasible]}}, ["chop tree"], np.array([reward]))
    audit.compare_with_oracle(goals, feasible)
    summary = audit.summarize()
    assert (summary["goal_precision"], summary["goal_recall"]) == (0.333, 0.5)
    assert summary["goals"]["chop trees"] == {"suggested": 2, "feasible": 2, "rewarded": 1, "matches": ["chop tree"]}
    assert summary["goals"]["mine diamond"] == {"suggested": 2, "matches": ["mine diamond"]}


def test_the_oracle_agrees_with_itself(make_args):
    summary = ellm.main(make_args(goals="oracle", goals_file=None, repeats=1000))
    assert summary["goal_precision"] == summary["goal_recall"] == 1


def test_an_agent_lists_only_the_remaining_goals(make_args):
    ellm.main(args := make_args(total_timesteps=4, repeats=0))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    set_faced_cell(agent.envs.games[0], "tree")
    agent.step("noop")
    assert "chop tree" in agent.goals
    agent.step("chop tree")
    set_faced_cell(agent.envs.games[0], "tree")
    agent.step("noop")
    assert "You see tree." in agent.caption and "chop tree" not in agent.goals


def test_a_noun_that_no_goal_names_is_a_blind_spot(make_args):
    goal_reward = ellm_blind_spots.BlindSpotReward(build_agent(make_args(script=ellm)))
    goal_reward.args = make_args(script=ellm_blind_spots)
    (goals,) = goal_reward.filter_goals([{"chop tree": 1}])
    phrases = "make wood pickaxe", "eat wood pickaxe", "chop tree", "eat tree"  # the goals name the tree
    assert [goals.get(phrase) for phrase in phrases] == [0.5, 0.5, 1, None]


@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.7), (0.75, 0.7 / 4), (1, 0)])
def test_a_rare_item_renews_achieved_goals_that_name_nothing_held(make_args, rate, expected):
    agent, goals = build_agent(make_args()), [dict.fromkeys(["place furnace", "make stone pickaxe", "mine iron"], 1)]
    agent.args = make_args(script=ellm_goal_renewal)
    goal_reward = ellm_goal_renewal.RenewingGoalReward(agent)
    agent.achievement_rates |= dict.fromkeys(goals[0], rate)
    weights = []
    for action in ("eat iron", "mine iron", "mine iron"):
        goal_reward.counts[0] |= {"place furnace": np.inf, "make stone pickaxe": np.inf}
        goal_reward.renewed[0].clear()
        set_up_state(agent.envs, "iron", stone_pickaxe=1, iron=1)
        info = step_by_name(agent.envs, action)[4]
        goal_reward.mark_achieved(ellm.caption_transitions(info), info)
        weights += goal_reward.filter_goals(goals)
    assert [row.get("place furnace", 0) for row in weights] == pytest.approx([0, expected, 0])
    assert "make stone pickaxe" not in weights[1]


def test_a_rare_goal_is_tried_after_an_action_with_an_effect(make_args):
    agent = build_agent(make_args(), 400)
    agent.args, agent.achievement_rates["place furnace"] = make_args(script=ellm_goal_renewal), 0
    info = {"target": np.zeros((400, 1), bool), "action": {"took_effect": np.arange(400) < 200}}
    actions = np.zeros(400, int)
    ellm_goal_renewal.sample_actions_after_change(agent, actions, [{"place furnace": 1}] * 400, info)
    assert np.mean(actions[:200] == agent.envs.action_names.index("place furnace")) == pytest.approx(0.5, abs=0.1)
    assert not actions[200:].any()


@pytest.mark.parametrize("script", [ellm_blind_spots, ellm_goal_renewal])
def test_an_extension_resumes_and_is_loaded_with_its_override(make_args, script):
    assert_resume_changes_nothing(make_args, 160, 320, script)
    goal_reward = load_agent(make_args("whole").run_dir, cache_dir=make_args().cache_dir).policy.goal_reward
    assert isinstance(goal_reward, ellm.GoalReward) and type(goal_reward) is not ellm.GoalReward
