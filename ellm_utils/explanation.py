"""Why a step was rewarded, as the video, `load_agent` and the player show it."""

from typing import Any


class Explanation:
    """Follows the `Decision`s of one episode in one environment. The public attributes describe its last step."""

    def __init__(self, decision: Any) -> None:
        """`decision` is that of the episode's first state."""
        self.decision = decision
        self.achieved_goals: list[str] = []
        self.transition_caption: str | None = None
        self.matched_goal: str | None = None
        self.similarity = 0.0  # the cosine to `matched_goal`, or else the highest to any active goal
        self.reward = 0.0
        self._event = {"Transition": "none yet"}  # the last step with a caption, which stays on show
        self._event_age = 0

    @property
    def caption(self) -> str:
        return " ".join(self.decision.captions[0])

    @property
    def goals(self) -> list[str]:
        """The goals that can still be rewarded."""
        return list(self.decision.goals[0]) if self.decision.goals is not None else []

    def update(self, decision: Any) -> None:
        """Explain the step that led to `decision`. It is judged by the goals from before it."""
        caption = decision.transition_captions[0] if decision.transition_captions is not None else None
        rewards = decision.rewards
        if callable(rewards):
            rewards = rewards(self.decision.goals, decision.transition_captions)
        self.transition_caption = caption
        self.reward = float(rewards[0]) if rewards is not None else 0.0
        self.matched_goal, self.similarity = None, 0.0
        self._event_age += bool(self._event_age)
        if caption and decision.matcher:
            self._event = {"Transition": caption} | self.match_caption(caption, decision.matcher)
            self._event_age = 1
        self.decision = decision

    def match_caption(self, caption: str, matcher: Any) -> dict[str, str]:
        """Set `matched_goal`, `similarity` and `achieved_goals`, and return them as text."""
        cosines = {goal: matcher.encoder.compute_cosine(goal, caption) for goal in self.goals}
        matches = [goal for goal in cosines if matcher.match(goal, caption)]
        nearest = max(matches or cosines, key=cosines.__getitem__, default=None)
        self.similarity = cosines[nearest] if nearest else 0.0
        if matches:
            self.matched_goal = nearest
            text = f"{nearest} (a repeat)" if nearest in self.achieved_goals else f"{nearest}"
            self.achieved_goals += [goal for goal in matches if goal not in self.achieved_goals]
        elif achieved := [goal for goal in self.achieved_goals if matcher.match(goal, caption)]:
            text = f"none; {achieved[0]} is already achieved"
        else:
            text = f"none; the nearest is {nearest}" if nearest else "none"
        return {"Matched goal": text, "Cosine": f"{self.similarity:.2f}", "Reward": f"{self.reward:.2f}"}

    def describe(self) -> dict[str, str]:
        """The sections of the text panel. A policy that has no goals, or no reward for them, has fewer."""
        sections = {"Caption": self.caption}
        if self.decision.goals is not None:
            goals = [f"{goal} (again)" if goal in self.achieved_goals else goal for goal in self.goals]
            sections["Remaining goals"] = ", ".join(goals) or "none"
        if self.decision.matcher:
            sections["Achieved goals"] = ", ".join(self.achieved_goals) or "none"
            sections |= self._event
            if self._event_age > 1:
                sections["Transition"] += f" ({self._event_age} steps ago)"
        return sections
