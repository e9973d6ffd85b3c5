"""Captions, goals, goals.json and the reward on Crafter."""

import json
import re

import numpy as np
import pytest
from conftest import GOALS, get_exit_message, set_faced_cell, set_up_state, step_by_name

import ellm_dqn_crafter as ellm
from ellm_envs.audit import GoalAudit
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter.state import COW, INVENTORY
from ellm_envs.crafter_names import NOUNS, PHRASES, SUBJECTS
from ellm_envs.vector import BatchedSimulator
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.goals_file import read_scores

FACTS = [ellm.TEMPLATES[kind].format(name) for kind, names in SUBJECTS.items() for name in names]


def caption_action(envs, name, args=None, rng=None):
    info = step_by_name(envs, name)[4]["final_info"]
    index = ellm.caption_transitions(args or ellm.Args(), info, rng or np.random.default_rng(0))[0]
    return None if index == ellm.NO_CAPTION else PHRASES[index]


def build_goal_source(args):
    return ellm.GoalSource(args, read_scores(args.goals_file, FACTS) if args.goals_file else {}, None)


def build_goal_reward(args):
    return ellm.GoalReward(args, ellm.TextEncoder(args, PHRASES, None), build_goal_source(args), 1)


def suggest_goals(args, info):
    return build_goal_source(args).suggest_goals(ellm.caption_states(info, SUBJECTS), info)[0]


def collect_rewards(args, *actions, **state):
    """The rewards of these actions in one episode, each taken from the same state."""
    envs, goal_reward, rewards = CrafterVectorEnv(), build_goal_reward(args), []
    for action in actions:
        goal_rewards = goal_reward.compute_goal_rewards([suggest_goals(args, set_up_state(envs, **state))])
        info = step_by_name(envs, action)[4]
        captions = ellm.caption_transitions(args, info, np.random.default_rng(0))
        rewards += goal_reward.compute_rewards(goal_rewards, captions).tolist()
        goal_reward.mark_achieved(captions, info)
    return rewards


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
    envs, args, rng, rates = CrafterVectorEnv(), ellm.Args(**noise), np.random.default_rng(0), []
    for name in ("eat tree", "mine stone", "noop"):
        set_up_state(envs, "tree")
        info = step_by_name(envs, name)[4]
        rates.append(np.mean([ellm.caption_transitions(args, info, rng) != ellm.NO_CAPTION for _ in range(500)]))
    assert rates == pytest.approx(expected, abs=0.06 * bool(noise))


def test_the_projection_keeps_similar_sentences_similar(make_args):
    encoder = ellm.TextEncoder(make_args(), FACTS, None)
    texts = "You see cow.", "You face cow.", "You see iron.", "You see a cow nearby."  # the last is not in FACTS
    features = encoder.encode_sums([(text,) for text in texts])
    cosines = features @ features[0] / np.linalg.norm(features, axis=1) / np.linalg.norm(features[0])
    assert cosines[1] > 0.6 and cosines[2] < 0.3 and cosines[3] > 0.8


def test_prompts_name_nothing_from_the_game():
    prompts = [value for name, value in vars(ellm).items() if name.endswith(("_PROMPT", "_EXAMPLES", "_QUESTION"))]
    assert len(prompts) >= 4
    assert not set(re.findall(r"[a-z]+", json.dumps(prompts).replace("\\n", " ").lower())) & set(
        " ".join(NOUNS).split()
    )


def test_goals_follow_the_facts_and_only_the_oracle_reads_the_truth(make_args):
    info = set_up_state(CrafterVectorEnv(), "tree", wood=1)
    assert "place crafting table" in suggest_goals(make_args(goals="oracle", goals_file=None), info)
    del info["truth"]
    assert suggest_goals(make_args(), info) == {"chop grass": 0.5, "chop tree": 1, "make crafting table": 1}
    assert "eat grass" in suggest_goals(make_args(min_score=0.01), info)
    assert len(suggest_goals(make_args(goals="novelty", goals_file=None), info)) == 134


def test_shuffled_scores_suggest_as_many_goals_but_others_for_each_seed(make_args):
    info = set_up_state(CrafterVectorEnv(), "tree", wood=1)
    settings = [(False, 1), (True, 1), (True, 2), (True, 1)]
    goals = [tuple(suggest_goals(make_args(shuffle_scores=flag, seed=seed), info)) for flag, seed in settings]
    assert len(set(goals)) == 3 and goals[1] == goals[3]
    assert {len(set(each) & set(PHRASES)) for each in goals} == {3}


def test_an_entry_with_two_facts_needs_both(make_args, goals_file):
    goals_file.write_text('{"You have wood. You see crafting table.": {"make wood sword": 1}}')
    assert suggest_goals(make_args(), set_up_state(CrafterVectorEnv(), wood=1)) == {}
    assert suggest_goals(make_args(), set_up_state(CrafterVectorEnv(), "table", wood=1)) == {"make wood sword": 1}


def test_an_entry_for_the_whole_caption_is_used_alone():
    scores = {"You see tree.": {"chop tree": 1}, "You see tree. You face tree.": {"eat tree": 1}}
    source = ellm.GoalSource(ellm.Args(), scores, None)
    assert list(source.look_up_goals(("You see tree.", "You face tree."))) == ["eat tree"]
    assert list(source.look_up_goals(("You see cow.", "You see tree.", "You face tree."))) == ["chop tree", "eat tree"]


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
    goal_reward = build_goal_reward(make_args())
    cosine = np.dot(*goal_reward.phrase_encoder.encoder.embed([goal, caption]))
    reward = goal_reward.compute_goal_rewards([{"sleep": 1, goal: 1}])[0, PHRASES.index(caption)]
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
    goal_reward, index = build_goal_reward(make_args(threshold=0.85)), PHRASES.index("place furnace")
    for phrase, aimed in (("place furnace", False), ("make furnace", True)):
        goal_reward.mark_achieved(np.array([PHRASES.index(phrase)]), {"action": {"aimed": np.array([aimed])}})
        assert goal_reward.reward_multipliers[0, index] == 0


def test_a_new_episode_restores_goals_and_rare_ones_pay_more(make_args):
    goal_reward, tree, cow = build_goal_reward(make_args()), PHRASES.index("chop tree"), PHRASES.index("eat cow")
    goal_reward.mark_achieved(np.array([tree]), {"action": {"aimed": np.array([False])}})
    goal_reward.end_episodes(np.array([True]))
    rewards = goal_reward.weight_by_rarity(goal_reward.compute_goal_rewards([{"chop tree": 1, "eat cow": 1}]))
    assert rewards[0, [tree, cow]] == pytest.approx([1, (0.05 + 0.95 * 0.99) ** -0.5])


@pytest.mark.parametrize("reward", [0, 0.5])
def test_a_noun_that_no_goal_names_can_still_pay(make_args, reward):
    goal_rewards = build_goal_reward(make_args(blind_spot_reward=reward)).compute_goal_rewards([{}])[0]
    phrases = "make wood pickaxe", "eat wood pickaxe", "eat tree"  # the goals name the tree
    assert [goal_rewards[PHRASES.index(phrase)] for phrase in phrases] == [reward, reward, 0]


@pytest.mark.parametrize("hidden", ["caption_input", "goal_input"])
def test_an_input_can_be_hidden_from_the_policy(hidden):
    args, features = ellm.Args(**{hidden: False}), np.ones((1, ellm.TEXT_SIZE))
    caption, goals = ellm.build_inputs(args, np.zeros((1, 80), np.uint8), features, features)[1][0].chunk(2)
    assert (caption.any(), goals.any()) == (args.caption_input, args.goal_input)


def test_the_audit_counts_suggestions_rewards_and_agreement_with_the_oracle(make_args):
    audit, goals = (
        GoalAudit(build_goal_reward(make_args()).match_goal, PHRASES),
        ["chop trees", "eat tree", "mine diamond"],
    )
    feasible = np.isin(PHRASES, ["chop tree", "chop grass"])
    for reward in (1, 0):
        audit.record([goals], {"truth": {"feasible": [feasible]}}, [PHRASES.index("chop tree")], np.array([reward]))
    audit.compare_with_oracle(goals, feasible)
    summary = audit.summarize()
    assert (summary["goal_precision"], summary["goal_recall"]) == (0.333, 0.5)
    assert summary["goals"]["chop trees"] == {"suggested": 2, "feasible": 2, "rewarded": 1, "matches": ["chop tree"]}
    assert summary["goals"]["mine diamond"] == {"suggested": 2, "matches": ["mine diamond"]}


def test_the_oracle_agrees_with_itself(make_args):
    summary = ellm.main(make_args(goals="oracle", goals_file=None))
    assert summary["goal_precision"] == summary["goal_recall"] == 1


@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.7), (0.75, 0.7 / 4), (1, 0)])
def test_a_rare_find_renews_achieved_goals_that_name_nothing_held(make_args, rate, expected):
    goal_reward, envs = build_goal_reward(args := make_args(renewal=0.7)), CrafterVectorEnv()
    goal_reward.reward_multipliers[:], goal_reward.achievement_rates[:] = 0, rate
    multipliers = []
    for action in ("eat iron", "mine iron", "mine iron"):
        set_up_state(envs, "iron", stone_pickaxe=1, iron=1)
        info = step_by_name(envs, action)[4]
        goal_reward.mark_achieved(ellm.caption_transitions(args, info, np.random.default_rng(0)), info)
        multipliers.append(dict(zip(PHRASES, goal_reward.reward_multipliers[0].tolist(), strict=True)))
        goal_reward.reward_multipliers[:] = 0
    assert [row["place furnace"] for row in multipliers] == pytest.approx([0, expected, 0])
    assert multipliers[1]["make stone pickaxe"] == 0


def test_stock_pays_when_a_goal_gathers_it_and_costs_when_it_is_wasted(make_args, goals_file, monkeypatch):
    goals_file.write_text('{"You see grass.": {"chop tree": 1}}')
    script = iter([("tree", "chop tree"), ("stone", "mine stone"), ("grass", "place stone")])

    def act(explorer, *_):
        faced, name = next(script)
        set_faced_cell(explorer.envs.games[0], faced)
        return np.array([explorer.envs.action_names.index(name)])

    def equip(envs):
        for item, count in dict(wood=2, stone=2, wood_pickaxe=1).items():
            envs.games["inventory"][0, INVENTORY.index(item)] = count
        return BatchedSimulator.get_observation(envs)

    monkeypatch.setattr(ellm.Explorer, "sample_goal_actions", act)
    monkeypatch.setattr(CrafterVectorEnv, "get_observation", equip)
    ellm.main(args := make_args(num_envs=1, total_timesteps=3, idle_cost=0, stock_reward=0.5, eval_episodes=1))
    rewards = read_checkpoint(args.run_dir)["replay_buffer"]["filled_columns"][3]
    assert rewards.tolist() == pytest.approx([1 + 0.5 * np.log(3 / 2), 0, 0.5 * np.log(2 / 3)])
