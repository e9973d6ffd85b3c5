"""Goal renewal for long Crafter runs: an extension that imports ellm_dqn_crafter.py and overrides two of its parts.

    python examples/ellm_goal_renewal.py --total-timesteps 10000000 --fade-steps 8000000 --learning-rate 8e-4

Iron tools need a table and a furnace. Those were placed long before the iron was found, and far away, and placing
them again earns nothing. So finding a rare item renews the achieved goals. No rule of the game is consulted.
"""

import itertools
from dataclasses import dataclass
from unittest import mock

import numpy as np

import ellm_dqn_crafter as ellm
from ellm_dqn_crafter import Agent, Goals, sample_aimed_actions
from ellm_utils.evaluation import Info
from ellm_utils.flags import Fraction
from ellm_utils.run import parse_args


@dataclass
class Args(ellm.Args):
    """Pretrain a Crafter agent with ELLM and goal renewal."""

    renewal: Fraction = 0.7  # after a rare item is found, achieved goals have up to this weight again
    aim_after_change: bool = True  # --aim-e also tries any rarely achieved goal after an action that had an effect


def get_noun(goal: str) -> str:
    return goal.partition(" ")[2]


class RenewingGoalReward(ellm.GoalReward):
    args: Args

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.envs = agent.envs
        self.renewed: list[Goals] = [{} for _ in self.counts]  # the least weight of each renewed goal

    def filter_goals(self, goals: list[Goals]) -> list[Goals]:
        remaining_goals = super().filter_goals(goals)
        for suggested, remaining, renewed in zip(goals, remaining_goals, self.renewed):
            for goal, weight in renewed.items():
                if goal in suggested and weight > remaining.get(goal, 0):
                    remaining[goal] = weight
        return remaining_goals

    def mark_achieved(self, transition_captions: list, info: Info) -> None:
        super().mark_achieved(transition_captions, info)
        for index in np.flatnonzero(transition_captions).tolist():
            counts, renewed = self.counts[index], self.renewed[index]
            held = set(itertools.compress(self.envs.subjects["carried"], info["carried"][index]))
            for goal in sorted(counts):
                if self.matcher.match(goal, transition_captions[index]):
                    renewed.pop(goal, None)
                    if counts[goal] == 1 and info["action"]["took_effect"][index] and get_noun(goal) in held:
                        self.renew_goals(index, held, self.rates[goal])

    def renew_goals(self, index: int, held: set, discovery_rate: float) -> None:
        """An item was gathered for the first time. The rarer that is, the higher the renewed goals' weight."""
        weight = self.args.renewal * min(2 - 2 * discovery_rate, 1) ** 2
        for goal in sorted(self.counts[index]):
            if get_noun(goal) not in held:
                self.renewed[index][goal] = max(weight, self.renewed[index].get(goal, 0))

    def end_episodes(self, dones: np.ndarray) -> None:
        super().end_episodes(dones)
        for index in np.flatnonzero(dones):
            self.renewed[index] = {}


def sample_actions_after_change(agent: Agent, actions: np.ndarray, goals: list[Goals], info: Info) -> None:
    """A new tool is possible for only a step or two, so an action with an effect is followed by a rare goal's."""
    sample_aimed_actions(agent, actions, goals, info)
    for index in ellm.select_envs(agent, agent.args.aim_e * agent.args.aim_after_change):  # type: ignore[attr-defined]
        if info["action"]["took_effect"][index]:
            weights = [
                weight * agent.goal_reward.compute_rarity(goal) * (1 - agent.achievement_rates[goal])
                for goal, weight in goals[index].items()
            ]
            probabilities = np.divide(weights, max(sum(weights), 1))
            choice = agent.rng.multinomial(1, [*probabilities, 0]).argmax()  # the last outcome takes the remainder
            if choice < len(weights):
                ellm.try_goal(agent, actions, index, [*goals[index]][choice])


# The two names are replaced only while these functions run, so the imported script is unchanged for other users.
override = mock.patch.multiple(ellm, GoalReward=RenewingGoalReward, sample_aimed_actions=sample_actions_after_change)
load_policy = override(ellm.load_policy)
main = override(ellm.main)

if __name__ == "__main__":
    main(parse_args(Args))
