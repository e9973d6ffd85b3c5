"""ELLM's reward as a Gymnasium wrapper, for any environment and any learner.

    goal_source = GoalSource(prompt, LanguageModel(llm_name, cache_dir="cache"), SentenceEncoder(encoder_name, "cache"))
    env = EllmReward(env, caption_state, caption_transition, goal_source)

A language model is asked what to do about each sentence of the state's caption. The agent earns a bonus when the
caption of what it just did matches a goal that it has not yet achieved in this episode.
"""

import contextlib
import copy
import multiprocessing
import re
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym

from ellm_utils.cache import SentenceEncoder
from ellm_utils.goals_file import normalize_text, parse_list, read_scores
from ellm_utils.language_model import LanguageModel

STOP_WORDS = set("a an the some any this that i my you your it its of to with".split())
NEGATIONS = set("no not never nothing cannot can't don't doesn't didn't won't isn't fail fails failed".split())
OPPOSITE_PARTICLES = [("on", "off"), ("up", "down"), ("in", "out")]  # the encoder finds each pair similar
SUFFIXES = ("", "s", "es", "d", "ed", "en", "ing")


def list_content_words(text: str) -> set[str]:
    return set(re.findall(r"[\w']+", text.lower().replace("’", "'"))) - STOP_WORDS


def is_inflection(first: str, second: str) -> bool:
    """Whether the two words differ at most by a suffix, as "mine" and "mined" do."""
    shorter, longer = sorted([first, second], key=len)
    return any(shorter + suffix == longer for suffix in SUFFIXES)


class GoalSource:
    """Free-text goals, and their similarity to a caption. It can be shared, copied, and sent to another process."""

    def __init__(self, prompt: str, llm: LanguageModel | None, encoder: SentenceEncoder) -> None:
        """`prompt` is an instruction, then an example in each further paragraph: a sentence, and a list of goals."""
        self.llm = llm
        self.encoder = encoder
        self.goals_by_sentence: dict[str, list[str]] = {}
        self.file_goals: dict[str, list[str]] = {}

        instruction, *examples = re.split(r"\n\s*\n", prompt.strip())
        self.messages = [{"role": "system", "content": instruction}]
        for example in examples:
            sentence, _, goals = example.partition("\n")
            self.messages += [{"role": "user", "content": sentence}, {"role": "assistant", "content": goals}]

    @classmethod
    def from_file(cls, path: str, encoder: SentenceEncoder, min_score: float = 0.25) -> "GoalSource":
        """No model is asked. The file maps sentences to scored goals: {"You see a key.": {"take the key": 1}}."""
        source = cls("", None, encoder)
        for sentence, scores in read_scores(path).items():
            goals = source.file_goals.setdefault(sentence.rstrip("."), [])
            goals += [goal for goal, score in scores.items() if score >= min_score]
        return source

    def ask_model(self, llm: LanguageModel, sentence: str) -> list[str]:
        # Worker processes ask one at a time and then release the model, so only one copy of it is in memory.
        with llm.exclusive() if multiprocessing.parent_process() else contextlib.nullcontext():
            (reply,) = llm.chat([[*self.messages, {"role": "user", "content": sentence}]], max_tokens=32)
        return list(dict.fromkeys(parse_list(reply)))

    def suggest_goals(self, sentence: str) -> list[str]:
        """One query per sentence, and not per state, so their number does not grow with the length of the run."""
        if sentence not in self.goals_by_sentence:
            if self.llm:
                goals = self.ask_model(self.llm, sentence)
            else:
                goals = self.file_goals.get(normalize_text(sentence).rstrip("."), [])
            self.goals_by_sentence[sentence] = goals
        return self.goals_by_sentence[sentence]

    def compute_similarity(self, goal: str, caption: str) -> float:
        """The cosine between the two texts, as in the paper."""
        return self.encoder.compute_cosine(goal, caption)

    def compute_word_similarity(self, goal: str, caption: str) -> float:
        """How well the caption covers the least covered word of the goal, from 0 to 1.

        Nouns dominate a sentence's embedding: "read the bread" is closer to "eat the bread" than most paraphrases are.
        So each word that only the goal has is compared with the words that only the caption has.
        """
        goal_words, caption_words = list_content_words(goal), list_content_words(caption)
        missing_words, other_words = goal_words - caption_words, caption_words - goal_words
        if bool(goal_words & NEGATIONS) != bool(caption_words & NEGATIONS):
            return 0.0
        for pair in OPPOSITE_PARTICLES:
            if missing_words.intersection(pair) and other_words.intersection(pair):
                return 0.0
        if not other_words:  # the goal only says more, as "use the key to unlock the door" does
            return 1.0

        def compute_coverage(word: str) -> float:
            cosines = [is_inflection(word, other) or self.compute_similarity(word, other) for other in other_words]
            return max([0.0, *cosines])

        return min(map(compute_coverage, missing_words), default=1.0)


class EllmReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds a bonus for the first time in an episode that a transition's caption matches a goal.

    Args:
        caption_state: maps an observation to sentences.
        caption_transition: maps (obs, action, next_obs) to a sentence, or to None if nothing happened.
        goal_source: without one, every caption is its own goal, which is the novelty control.
        threshold: the least cosine between a goal and a caption that matches it.
        reward_scale: the bonus is at most the cosine times this.
        word_threshold: the least word similarity of a match. With 0, only the cosine decides, as in the paper.
        horizon: after an episode of fewer steps, bonuses shrink in proportion. In short episodes they would outweigh
            the task's reward, and teach the agent not to finish, which ends them. With 1 they are constant.
        goal_input: add the embedding of the remaining goals to the observation, under the key "goals".
    """

    def __init__(
        self,
        env: gym.Env,
        caption_state: Callable[[Any], Iterable[str]],
        caption_transition: Callable[[Any, Any, Any], str | None],
        goal_source: GoalSource | None,
        threshold: float = 0.7,
        reward_scale: float = 0.5,
        word_threshold: float = 0.6,
        horizon: int = 1000,
        goal_input: bool = False,
    ) -> None:
        # With its arguments on record, `gym.make(env.spec)` can build the wrapper again.
        arguments = {name: value for name, value in locals().items() if name not in ("self", "env")}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        if not (0 <= threshold <= 1 and 0 <= word_threshold <= 1):
            raise ValueError(f"threshold and word_threshold must be from 0 to 1, not {threshold} and {word_threshold}")
        if not (reward_scale >= 0 and horizon >= 1):
            raise ValueError("reward_scale must be at least 0, and horizon at least 1")

        self.caption_state = caption_state
        self.caption_transition = caption_transition
        self.goal_source = goal_source
        self.threshold = threshold
        self.word_threshold = word_threshold
        self.reward_scale = reward_scale
        self.horizon = horizon
        self.goal_input = goal_input
        self.matches: dict[tuple[str, str], float] = {}  # the results of `match_goal`
        self.achieved_captions: set[str] = set()  # those that earned a bonus in this episode
        self.step_count = 0  # of this episode
        self.bonus_factor = 1.0  # from the last episode's length

        if goal_input:
            if not goal_source:
                raise ValueError("goal_input needs a goal_source")
            spaces = env.observation_space
            entries = dict(spaces) if isinstance(spaces, gym.spaces.Dict) else {"observation": spaces}
            if "goals" in entries:
                raise ValueError('goal_input needs the key "goals", which the observation already has')
            embedding_space = gym.spaces.Box(-1, 1, goal_source.encoder.embed_text("").shape)
            self.observation_space = gym.spaces.Dict(entries | {"goals": embedding_space})

    def match_goal(self, goal: str, caption: str) -> float:
        """The cosine if the two texts match, and otherwise 0."""
        if not self.goal_source:
            return float(goal == caption)
        if (goal, caption) not in self.matches:
            cosine = self.goal_source.compute_similarity(goal, caption)
            is_match = cosine >= self.threshold
            is_match = is_match and self.goal_source.compute_word_similarity(goal, caption) >= self.word_threshold
            self.matches[goal, caption] = cosine if is_match else 0.0
        return self.matches[goal, caption]

    def observe(self, obs: Any) -> tuple[Any, dict[str, Any]]:
        """1. Caption the state. 2. Get its goals. 3. Drop those that this episode has achieved."""
        self.obs = copy.deepcopy(obs)  # an environment may change its arrays in place
        caption = self.caption_state(obs)
        sentences = [caption] if isinstance(caption, str) else list(caption)
        self.goals: list[str] = []
        if source := self.goal_source:
            for goal in dict.fromkeys(goal for sentence in sentences for goal in source.suggest_goals(sentence)):
                if not any(self.match_goal(goal, achieved) for achieved in self.achieved_captions):
                    self.goals.append(goal)
            if self.goal_input:  # as in the paper, the goals are embedded as one text
                entries = obs if isinstance(self.env.observation_space, gym.spaces.Dict) else {"observation": obs}
                obs = {**entries, "goals": source.encoder.embed_text(", ".join(self.goals)).copy()}
        return obs, {"caption": " ".join(sentences), "goals": list(self.goals)}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.achieved_captions.clear()
        self.step_count = 0
        obs, goal_info = self.observe(obs)
        return obs, info | goal_info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """4. Caption the transition, and compare it with the goals from before the step."""
        next_obs, task_reward, terminated, truncated, info = self.env.step(action)
        self.step_count += 1
        caption = self.caption_transition(self.obs, action, next_obs)
        matched_goal, cosine, bonus = None, 0.0, 0.0
        if caption and caption not in self.achieved_captions:
            for goal in self.goals if self.goal_source else [caption]:
                if self.match_goal(goal, caption) > cosine:
                    matched_goal, cosine = goal, self.match_goal(goal, caption)
            if matched_goal:
                self.achieved_captions.add(caption)
                bonus = self.reward_scale * self.bonus_factor * cosine
        if terminated or truncated:
            self.bonus_factor = min(self.step_count / self.horizon, 1)

        next_obs, goal_info = self.observe(next_obs)
        goal_info |= dict(transition_caption=caption, matched_goal=matched_goal, intrinsic_reward=cosine, bonus=bonus)
        return next_obs, float(task_reward) + bonus, terminated, truncated, info | goal_info
