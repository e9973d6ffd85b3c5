"""Goals for the model's blind spots: an extension that imports ellm_dqn_crafter.py and overrides one of its parts.

    python examples/ellm_blind_spots.py --goals-file results/goals.json

A skill that the model never suggests is never learned. So every phrase whose noun no goal names is always a goal,
at a lower weight. No rule of the game is consulted: the agent finds out which verb works.
"""

from dataclasses import dataclass
from unittest import mock

import ellm_dqn_crafter as ellm
from ellm_dqn_crafter import Agent, Goals
from ellm_envs.crafter_names import PHRASES
from ellm_utils.cli import require
from ellm_utils.flags import PositiveFraction
from ellm_utils.run import parse_args
from ellm_utils.state import cache_method


@dataclass
class Args(ellm.Args):
    """Pretrain a Crafter agent with ELLM, and with goals for the nouns that the model never names."""

    blind_spot_reward: PositiveFraction = 0.5  # the weight of those goals, against 1 for the model's


class BlindSpotReward(ellm.GoalReward):
    args: Args

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        is_fixed = self.args.goals == "llm" and self.args.ask != "generate"
        require(is_fixed, "blind spots need the model's whole table of goals, so no --goals and no --ask generate")
        self.scores = agent.scores

    @cache_method
    def list_blind_spots(self) -> Goals:
        """The phrases whose noun is in no phrase that a suggested goal matches."""
        goals = {goal for row in self.scores.values() for goal in row if row[goal] >= self.args.min_score}
        matched = [phrase for phrase in PHRASES if any(self.matcher.match(goal, phrase) for goal in goals)]
        named_nouns = {phrase.partition(" ")[2] for phrase in matched}
        return {phrase: 0 for phrase in PHRASES if phrase.partition(" ")[2] not in named_nouns}

    def filter_goals(self, goals: list[Goals]) -> list[Goals]:
        blind_spots = self.list_blind_spots()
        remaining_goals = super().filter_goals([suggested | blind_spots for suggested in goals])
        for remaining in remaining_goals:
            for goal in remaining.keys() & blind_spots:
                remaining[goal] *= self.args.blind_spot_reward
        return remaining_goals


# The name is replaced only while these functions run, so the imported script is unchanged for other users.
override = mock.patch.object(ellm, "GoalReward", BlindSpotReward)
load_policy = override(ellm.load_policy)
main = override(ellm.main)

if __name__ == "__main__":
    main(parse_args(Args))
