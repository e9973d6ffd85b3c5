"""ELLM on Crafter: pretrain a DQN agent on goals that a language model suggests (Du et al., ICML 2023).

The state is captioned, and a language model suggests goals that make sense there. The agent acts, and what it just
did is captioned too. It is rewarded when that caption is close, in sentence-embedding space, to a goal that it has
not yet achieved in this episode. It never sees the game's reward; the game's achievements only measure it.

    python ellm_dqn_crafter.py --seed 1
"""

import copy
import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ellm_envs.audit import GoalAudit
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTION_NAMES, PHRASES, SUBJECTS
from ellm_envs.frames import TILE, flatten_observations
from ellm_utils.acceleration import CapturedUpdate, CodeEmbedding, sum_vectors
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import require, require_memory
from ellm_utils.evaluation import Decision, Policy, evaluate_policy, get_world_seeds
from ellm_utils.goals_file import Scores, load_scores, normalize_text, split_sentences
from ellm_utils.language_model import LanguageModel
from ellm_utils.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveFraction, PositiveInt
from ellm_utils.run import Run, parse_args

SCRIPT = "ellm_dqn_crafter"
Info = dict[str, Any]


@dataclasses.dataclass
class Args:
    """Pretrain a Crafter agent on goals from a language model, without the game's reward."""

    # ELLM, as in the paper
    goals: Literal["llm", "oracle", "novelty"] = "llm"  # who suggests goals; with novelty, every phrase is one
    llm: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # a model's name or directory, or its name on the server
    ask: Literal["score", "generate-per-fact", "generate"] = "score"  # generate is the paper's: a query per caption
    min_score: Fraction = 0.25  # a goal is suggested when its score is at least this
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder's name or directory
    threshold: Fraction = 0.9  # a transition's caption matches a goal when their cosine is at least this
    once_per_episode: bool = True  # drop goals that were achieved in this episode, after their --repeats
    goal_input: bool = True  # show the policy the goals' embedding
    caption_input: bool = True  # show the policy the caption's embedding

    # Additions to the paper's reward and exploration; 0 switches each off, unless stated
    grounding_threshold: Fraction = 0.7  # a goal also matches its nearest caption from this cosine on (1: off)
    repeats: NonNegativeInt = 8  # times that a goal pays again in an episode, if it is done to the thing faced
    repeat_reward: Fraction = 0.1  # what a repeat pays, against 1 for the first time
    rarity: Fraction = 0.5  # a reward is divided by the share of recent episodes that earn it, to this power
    blind_spot_reward: Fraction = 0.0  # if no goal names a noun, every phrase with that noun pays this
    stock_reward: Fraction = 0.4  # paid per rise in log item counts that a goal brings, and charged per other fall
    renewal: Fraction = 0.0  # finding a rare item lets achieved goals pay up to this again, unless they name one held
    idle_cost: Fraction = 0.03  # cost of an action that is no move and earns nothing
    goal_e: Fraction = 0.1  # probability of an action that is named after a goal
    aim_e: Fraction = 0.5  # probability of trying a rarely achieved goal while facing the thing that it names
    aim_after_change: bool = False  # --aim-e also tries any rarely achieved goal after an action that had an effect
    roam_e: Fraction = 0.02  # probability of starting to repeat a random move
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    fade_to: Fraction = 0.1  # the learning rate and the exploration rates decay to this share (1: off)
    fade_steps: PositiveInt = 2_600_000  # steps over which they decay

    # Controls
    shuffle_scores: bool = False  # each phrase gets the scores of another, drawn at random
    false_negatives: Fraction = 0.0  # the share of transitions that lose their caption
    false_positives: Fraction = 0.0  # the share of failed actions that are captioned as if they had worked

    # Environment
    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun", "stock"] = "verb-noun"  # the paper's 139 actions, or Crafter's 17
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a grid of codes with the inventory, or the 64x64 frame
    num_envs: PositiveInt = 256  # environments that are stepped together

    # DQN
    total_timesteps: PositiveInt = 2_800_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 1e-3  # Adam's step size
    gamma: Fraction = 0.95  # discount factor
    n_step: PositiveInt = 3  # rewards summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 1_000_000  # steps kept in the replay buffer
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.05  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 50_000  # steps over which epsilon decays

    # The run
    seed: NonNegativeInt = 1  # seed of the worlds, the network and exploration
    exp_name: str | None = None  # names the run directory and the report's row
    run_dir: str | None = None  # directory for this run's files (default: a new one under runs/)
    resume: bool = False  # continue the run in --run-dir, or else the latest one under runs/ with these settings
    device: str = "cpu"  # cpu, cuda or cuda:N
    threads: PositiveInt = 1  # CPU threads of the learner and the simulator
    eval_episodes: PositiveInt = 100  # episodes of the final evaluation
    eval_e: Fraction = 0.01  # epsilon in evaluation (the paper: 0.001)
    capture_video: bool = False  # record an evaluation episode as video.mp4
    checkpoint_seconds: NonNegativeFloat = 120  # time between checkpoints
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "ellm"  # the project for --track
    wandb_entity: str | None = None  # the team for --track
    cache_dir: str = "~/.cache/ellm"  # where the models' answers are kept between runs
    goals_file: str | None = None  # read the scores from this goals.json, and load no language model
    llm_base_url: str | None = None  # ask this OpenAI-compatible server; the key is read from OPENAI_API_KEY
    llm_budget: NonNegativeInt = 2000  # most uncached queries for generated goals; then the run saves and stops


def check_args(args: Args) -> None:
    require(args.goal_e + args.aim_e <= 1, f"--goal-e ({args.goal_e}) + --aim-e ({args.aim_e}) must be at most 1")
    require(args.goals == "llm" or not args.goals_file, f"--goals {args.goals} takes no --goals-file")
    require(args.ask == "score" or (args.goals == "llm" and not args.goals_file), f"--ask {args.ask} needs a model")
    has_table = args.goals == "llm" and args.ask != "generate"
    require(has_table or not args.blind_spot_reward, "--blind-spot-reward needs a model's whole table of goals")
    require(has_table or not args.shuffle_scores, "--shuffle-scores needs a model's whole table of goals")


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Any:
    return CrafterVectorEnv(num_envs, args.rules, args.actions, args.obs, "rgb_array", threads=args.threads)


# Captioning: the simulator reports facts, and these functions turn them into words.
Caption = tuple[str, ...]
TEMPLATES = dict(visible="You see {}.", target="You face {}.", carried="You have {}.", feelings="You feel {}.")
TEXT_SIZE = 48  # numbers in the policy's view of a text


def get_facts(info: Info, subjects: dict[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Each sentence that a caption can hold, with a mask of the environments in which it is true."""
    facts: dict[str, np.ndarray] = {}
    for kind, names in subjects.items():
        facts.update(zip(map(TEMPLATES[kind].format, names), info[kind].T, strict=True))
    return facts


def caption_states(info: Info, subjects: dict[str, Sequence[str]]) -> list[Caption]:
    facts = get_facts(info, subjects)
    return [tuple(itertools.compress(facts, mask)) for mask in np.array(list(facts.values()), bool).T.tolist()]


# A transition's caption is an index into PHRASES: "sleep", and every verb-noun pair.
NO_CAPTION = -1
PHRASE_OF_ACTION = np.array([PHRASES.index(name) if name in PHRASES else NO_CAPTION for name in ACTION_NAMES])
PHRASE_VERBS, _, PHRASE_NOUNS = np.array([phrase.partition(" ") for phrase in PHRASES]).T
NAMES_TARGET = np.array([thing == PHRASE_NOUNS for thing in (*SUBJECTS.get("target", ()), None)])  # None: no target
NAMES_ITEM = np.array(SUBJECTS.get("carried", ()), str)[:, None] == PHRASE_NOUNS  # (items, phrases)
SAME_NOUN = PHRASE_NOUNS[:, None] == PHRASE_NOUNS  # (phrases, phrases)


def caption_transitions(args: Args, info: Info, rng: np.random.Generator) -> np.ndarray:
    """What the agent just did. A real action that failed has no caption.

    Nonsense aimed at the thing it names ("eat zombie") has one. If it had none, the game would filter out bad goals
    for free, and rewarding every phrase would be as good as any model.
    """
    action = info["action"]
    happened = action["took_effect"] | (action["aimed"] & ~action["has_rule"])
    noise = rng.random(len(happened))
    is_captioned = np.where(happened, noise >= args.false_negatives, noise < args.false_positives)
    return np.where(is_captioned, PHRASE_OF_ACTION[action["name"]], NO_CAPTION)


def fit_projection(embeddings: Tensor) -> Tensor:
    """The principal directions, half whitened: similar texts stay similar, and their differences are easy to read."""
    variances, directions = torch.linalg.eigh(embeddings.T @ embeddings)
    projection = (directions / variances.clamp(min=0.01) ** 0.25)[:, -TEXT_SIZE:]
    return projection / (embeddings @ projection).norm(dim=1).mean()


class TextEncoder:
    """The frozen sentence encoder and a projection. Any text works; a text outside `vocabulary` is embedded on use."""

    state_names = ("projection",)

    def __init__(self, args: Args, vocabulary: Sequence[str], state: dict[str, Tensor] | None) -> None:
        self.encoder = SentenceEncoder(args.encoder, args.cache_dir)
        self.indices = {text: index for index, text in enumerate(vocabulary)}
        self.embeddings = self.encoder.embed(vocabulary)  # (len(vocabulary), embedding size)
        self.projection = (state["projection"] if state else fit_projection(Tensor(self.embeddings))).numpy().copy()
        self.features = self.embeddings @ self.projection  # (len(vocabulary), TEXT_SIZE)

    @functools.lru_cache(2**12)
    def embed(self, text: str) -> np.ndarray:
        return self.embeddings[self.indices[text]] if text in self.indices else self.encoder.embed([text])[0]

    def encode_sums(self, captions: list[Caption]) -> np.ndarray:
        return sum_vectors(captions, lambda text: self.embed(text) @ self.projection, TEXT_SIZE)


# Prompting. The examples use nouns from outside the game, so that they give away no answer.
VERB_PROMPT = """Things to do in a survival game like Minecraft:
- attack wolf
- mine gold
- make copper axe
- eat chicken
- place torch
- chop bamboo
- drink milk
- place chest
- make leather helmet
-"""
FACT_PROMPT = """Minecraft tips. What you see, you can gather or fight. \
What you have, you can craft into tools and workstations, or build with.

You see wolf. Go and attack wolf
You have wool. Use it to make bed
You see gold. Go and mine gold
You have clay. Use it to place kiln
You see bamboo. Go and chop bamboo
You have string. Use it to make loom
You feel cold. Go and drink tea
You have copper. Use it to make copper axe
You see chicken. Go and eat chicken
You have blaze rod. Use it to make brewing stand
You see anvil. Go and make gold helmet
You have brick. Use it to place brick
"""
LEAD_INS = {"visible": "Go and", "carried": "Use it to", "feelings": "Go and"}
CHAT_PROMPT = """You advise a player of a survival game like Minecraft. List a few things to do next, one per line. \
Each is a verb (mine, eat, attack, chop, drink, place, make, sleep) and a noun."""
CHAT_EXAMPLES = {
    "You see bamboo. You see chicken. You see wolf. You face bamboo.": "- chop bamboo\n- eat chicken\n- attack wolf",
    "You see gold. You see milk. You have copper. You have torch.": (
        "- mine gold\n- drink milk\n- make copper axe\n- place torch"
    ),
}
YES_NO_QUESTION = '{}\n\nIs "{}" a sensible way to complete the last line? Answer yes or no.'  # for servers
MIN_LINE_PROBABILITY = 0.003  # of a free-text goal from a local model
Goals = dict[str, float]  # each goal's text, and its score


def compute_scores(verb_priors: np.ndarray, likelihoods: np.ndarray) -> np.ndarray:
    """A phrase scores high for a fact if its verb suits its noun, in general and there, and no fact suits it better."""
    likelihoods = likelihoods / likelihoods.sum(axis=1, keepdims=True).clip(min=1e-30)  # (facts, phrases)
    rivals = SAME_NOUN | (SAME_NOUN.sum(axis=0) == 1)  # a phrase that is alone on its noun competes with all
    verb_shares = likelihoods / (likelihoods @ rivals).clip(min=1e-30)
    return (verb_priors * np.sqrt(verb_shares) * likelihoods / likelihoods.max(axis=0).clip(min=1e-30)).round(2)


def ground_goal(phrase_encoder: TextEncoder, goal: str) -> tuple[int, np.ndarray]:
    """The index of the nearest phrase, and the cosine to each. Nouns dominate cosines, so verbs get extra weight."""
    cosines = (phrase_encoder.embeddings @ phrase_encoder.embed(goal)).round(5)
    verb_cosines = np.array(list(map(phrase_encoder.embed, PHRASE_VERBS))) @ phrase_encoder.embed(goal.split(" ")[0])
    return int((cosines + 2 * verb_cosines).argmax()), cosines


def parse_goals(reply: str) -> Goals:
    """The items of a list, without its markers, emphasis, reasons and the prose around it."""
    text = re.sub(r"```\w*|\*\*|__|[`\"[\]{}]|\b[Gg]oals\"?:", "", reply)
    marked_lines = re.findall(r"^\s*(?:[-*•+]|\d+[.)])(.*)", text, re.MULTILINE)
    lines = marked_lines or [line for line in text.splitlines() if not line.rstrip().endswith(":")]
    items = [item for line in lines for item in re.split("[,;]", re.split(r":|\(| - |–|—", line)[0])]
    return dict.fromkeys(filter(None, (normalize_text(item).strip("*_. ") for item in items)), 1.0)


def generate_goals(llm: LanguageModel, situations: list[str]) -> Scores:
    """Open-ended asking, as in the paper: the model reads each situation and writes a list."""
    messages = [{"role": "system", "content": CHAT_PROMPT}]
    for situation, reply in CHAT_EXAMPLES.items():
        messages += [{"role": "user", "content": situation}, {"role": "assistant", "content": reply}]
    replies = llm.chat([[*messages, {"role": "user", "content": text}] for text in situations], max_tokens=48)
    return dict(zip(situations, map(parse_goals, replies), strict=True))


def ask_per_fact(args: Args, llm: LanguageModel, phrase_encoder: TextEncoder) -> Scores:
    """One query without context and one per fact, however long the run. The model scores phrases or writes goals."""
    lead_ins = {TEMPLATES[kind].format(name): LEAD_INS[kind] for kind in LEAD_INS for name in SUBJECTS.get(kind, ())}
    prompts = [f"{FACT_PROMPT}{fact} {lead_in}" for fact, lead_in in lead_ins.items()]
    verb_priors = llm.compute_likelihoods([VERB_PROMPT], PHRASES, YES_NO_QUESTION, end="\n")[0]
    if not llm.base_url:  # a server's probability of yes is a prior already
        verb_priors /= SAME_NOUN @ verb_priors  # the verb's probability, given the noun
    candidates = [PHRASES[index] for index in np.flatnonzero(verb_priors >= args.min_score)]  # it bounds the score
    if args.ask == "score":
        table = llm.compute_likelihoods(prompts, candidates, YES_NO_QUESTION)  # (facts, candidates)
        proposals = [dict(zip(candidates, row, strict=True)) for row in table]
    elif llm.base_url:
        proposals = list(generate_goals(llm, list(lead_ins)).values())
    else:
        proposals = llm.complete_lines(prompts, MIN_LINE_PROBABILITY)

    # Ground each goal to its nearest phrase. A phrase's likelihood is the sum over its goals.
    likelihoods, indices = np.zeros((len(prompts), len(PHRASES))), {}
    for row, goals in zip(likelihoods, proposals, strict=True):
        for goal, likelihood in goals.items():
            index, cosines = ground_goal(phrase_encoder, goal)
            if PHRASES[index] in candidates and cosines[index] >= args.grounding_threshold:
                indices[goal] = index
                row[index] += likelihood
    scores = {}
    for fact, goals, row in zip(lead_ins, proposals, compute_scores(verb_priors, likelihoods).tolist(), strict=True):
        scores[fact] = {goal: row[index] for goal, index in indices.items() if goal in goals and row[index] > 0}
    return scores


class GoalSource:
    """The goals of each state. Only the oracle reads the game's ground truth."""

    def __init__(self, args: Args, scores: Scores, llm: LanguageModel | None) -> None:
        self.args, self.scores, self.llm = args, scores, llm
        shuffled = random.Random(args.seed).sample(PHRASES, len(PHRASES))
        self.substitutes = dict(zip(PHRASES, shuffled, strict=True)) if args.shuffle_scores else {}
        self.table: dict[frozenset[str], Goals] = {}
        self.sentences: set[str] = set()  # of the table's keys
        self.add_scores(scores)

    def add_scores(self, scores: Scores) -> None:
        self.scores.update(scores)
        for situation, row in scores.items():
            goals = {self.substitutes.get(goal, goal): row[goal] for goal in row if row[goal] >= self.args.min_score}
            self.table[frozenset(split_sentences(situation))] = goals
            self.sentences.update(split_sentences(situation))

    @functools.lru_cache(2**15)
    def merge_entries(self, sentences: frozenset[str]) -> Goals:
        return dict(sorted(item for key, goals in self.table.items() if key <= sentences for item in goals.items()))

    def look_up_goals(self, caption: Caption) -> Goals:
        """The table's entry for the whole caption if there is one, else every entry whose sentences all hold."""
        sentences = frozenset(split_sentences(" ".join(caption)) if self.args.ask == "generate" else caption)
        return self.table[sentences] if sentences in self.table else self.merge_entries(sentences & self.sentences)

    def suggest_goals(self, captions: list[Caption], info: Info) -> list[Goals]:
        if self.args.goals == "oracle":
            return [{PHRASES[index]: 1.0 for index in mask.nonzero()[0]} for mask in info["truth"]["feasible"]]
        if self.args.goals == "novelty":
            return [dict.fromkeys(PHRASES, 1.0)] * len(captions)
        if self.args.ask == "generate" and self.llm:
            unseen = [text for text in dict.fromkeys(map(" ".join, captions)) if text not in self.scores]
            self.add_scores(generate_goals(self.llm, unseen))
        return [self.look_up_goals(caption) for caption in captions]


# Reward
class GoalReward:
    """ELLM's reward: the highest cosine between a transition's caption and the goals that are not yet achieved."""

    state_names = ("achieved_counts", "reward_multipliers", "achievement_rates")

    def __init__(self, args: Args, phrase_encoder: TextEncoder, goal_source: GoalSource, num_envs: int) -> None:
        self.args, self.phrase_encoder = args, phrase_encoder
        self.achieved_counts = np.zeros((num_envs, len(PHRASES)), np.int32)  # in this episode
        self.reward_multipliers = np.ones((num_envs, len(PHRASES)), np.float32)
        self.achievement_rates = np.ones(len(PHRASES))  # over recent episodes
        self.synonyms = np.array([self.match_goal(phrase) > 0 for phrase in PHRASES])
        self.known_goals = tuple(sorted({goal for goals in goal_source.table.values() for goal in goals}))
        named_nouns = PHRASE_NOUNS[self.match_goals(self.known_goals) > 0]
        self.minimum_rewards = np.float32(args.blind_spot_reward) * np.isin(PHRASE_NOUNS, named_nouns, invert=True)

    @functools.lru_cache(2**12)
    def match_goal(self, goal: str) -> np.ndarray:
        """The goal's cosine to each phrase that matches it, and 0 for the others."""
        nearest, cosines = ground_goal(self.phrase_encoder, goal)
        is_match = cosines >= self.args.threshold
        is_match[nearest] |= cosines[nearest] >= self.args.grounding_threshold
        return np.where(is_match, cosines, 0)

    @functools.lru_cache(2**14)
    def match_goals(self, goals: tuple[str, ...]) -> np.ndarray:
        return np.max([np.zeros(len(PHRASES), np.float32), *map(self.match_goal, goals)], axis=0)

    def compute_goal_rewards(self, goals: list[Goals]) -> np.ndarray:
        """What each phrase would pay as the next transition's caption. Shape (num_envs, num_phrases)."""
        similarities = np.array([self.match_goals(tuple(env_goals)) for env_goals in goals])
        return np.maximum(similarities, self.minimum_rewards) * self.reward_multipliers

    def weight_by_rarity(self, goal_rewards: np.ndarray) -> np.ndarray:
        return goal_rewards * (0.05 + 0.95 * self.achievement_rates.astype(np.float32)) ** -self.args.rarity

    def compute_rewards(self, goal_rewards: np.ndarray, transition_captions: np.ndarray) -> np.ndarray:
        rewards = goal_rewards[np.arange(len(goal_rewards)), transition_captions]
        return np.where(transition_captions == NO_CAPTION, 0, rewards)

    def mark_achieved(self, transition_captions: np.ndarray, info: Info) -> None:
        """The once-per-episode filter. Repeats for making and placing would have the agent waste its stock."""
        achieved = self.synonyms[transition_captions] & (transition_captions != NO_CAPTION)[:, None]
        self.achieved_counts += achieved
        if self.args.once_per_episode:
            may_repeat = info["action"]["aimed"][:, None] & (self.achieved_counts <= self.args.repeats)
            limits = np.where(may_repeat, np.float32(self.args.repeat_reward), np.float32(0))
            np.minimum(self.reward_multipliers, limits, out=self.reward_multipliers, where=achieved)
        if self.args.renewal:  # what was placed before a rare find is far behind by then, so it may be needed again
            is_held = info["carried"] @ NAMES_ITEM  # (num_envs, num_phrases)
            was_gathered = (info["action"]["aimed"] & info["action"]["took_effect"])[:, None] & achieved & is_held
            finds = (was_gathered & (self.achieved_counts == 1)) * (2 - 2 * self.achievement_rates).clip(max=1) ** 2
            floors = self.args.renewal * finds.max(axis=1, keepdims=True) * ~is_held
            np.maximum(self.reward_multipliers, floors, out=self.reward_multipliers)

    def end_episodes(self, dones: np.ndarray) -> None:
        for counts in self.achieved_counts[dones]:
            self.achievement_rates += 0.01 * ((counts > 0) - self.achievement_rates)
        self.achieved_counts[dones] = 0
        self.reward_multipliers[dones] = 1


# Replay
class ReplayBuffer:
    """A ring of steps on the device. Each observation is stored once: its successor is `num_envs` rows further."""

    state_names = ("step_count", "filled_columns")

    def __init__(self, args: Args, obs: Tensor, feature_count: int = 2 * TEXT_SIZE) -> None:
        self.args, self.step_count = args, 0
        self.capacity = args.buffer_size // args.num_envs * args.num_envs
        require(self.capacity > args.num_envs * args.n_step, "--buffer-size must exceed --num-envs times --n-step")
        require_memory(self.capacity * (obs[0].nbytes + 2 * feature_count + 14), "--buffer-size", args.device)
        allocate = functools.partial(torch.empty, self.capacity, device=args.device)
        self.obs, self.text = allocate(obs.shape[1], dtype=obs.dtype), allocate(feature_count, dtype=torch.float16)
        self.actions, self.rewards = allocate(dtype=torch.int64), allocate(dtype=torch.float32)
        self.terminations, self.truncations = allocate(dtype=torch.int8), allocate(dtype=torch.int8)
        self.columns = self.obs, self.text, self.actions, self.rewards, self.terminations, self.truncations

    @property
    def filled_columns(self) -> list[Tensor]:
        return [column[: self.step_count] for column in self.columns]

    def add(self, *values: Any) -> None:
        start = self.step_count % self.capacity
        for column, value in zip(self.columns, values, strict=True):
            column[start : start + self.args.num_envs] = torch.as_tensor(value)
        self.step_count += self.args.num_envs

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        """Uniform rows. --rare-share of them become rows shortly before the best rewards in 16 further batches."""
        args, oldest = self.args, max(0, self.step_count - self.capacity)
        draws = rng.integers(oldest, self.step_count - args.num_envs * args.n_step, 17 * args.batch_size)
        rows, candidates = torch.as_tensor(draws, device=args.device).tensor_split([args.batch_size])
        count = int(args.batch_size * args.rare_share)
        lags = torch.as_tensor(args.num_envs * rng.integers(2 * args.n_step, size=count), device=args.device)
        best = candidates[self.rewards[candidates % self.capacity].topk(count).indices]
        rows[:count] = (best - lags).clip(min=oldest)
        return rows % self.capacity

    def sample(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """N-step transitions. A sum includes a terminal step. It omits a truncated one, which has no successor here."""
        args, stride, rows = self.args, self.args.num_envs, self.sample_rows(rng)
        offsets = torch.arange(args.n_step, device=args.device)
        window = (rows[:, None] + stride * offsets) % self.capacity  # (batch_size, n_step)
        terminations = self.terminations[window]
        is_summed = terminations.cumsum(1) - terminations + self.truncations[window].cumsum(1) == 0
        returns = (self.rewards[window] * is_summed * args.gamma**offsets).sum(1)
        discounts = args.gamma ** is_summed.sum(1) * (1 - (terminations * is_summed).sum(1))
        next_rows = (rows + stride * is_summed.sum(1)) % self.capacity
        inputs = [column.index_select(0, index) for index in (rows, next_rows) for column in (self.obs, self.text)]
        return *inputs, self.actions[rows], returns, discounts, is_summed[:, 0]


# Network
CELL_SIZE = 16  # numbers that describe one cell of the view


def build_pooling_matrix(shape: tuple[int, int], fovea: int) -> Tensor:
    """Weights that sum the view's cells: each near cell alone, then the four sides and the four corners."""
    i, j = np.indices(shape).reshape(2, -1) - np.array(shape)[:, None] // 2
    distance = abs(i) + abs(j)
    sides = [offset.clip(min=0) / distance.clip(min=1) ** 1.5 for offset in (i, -i, j, -j)]
    quadrants = [(a > 0) & (b > 0) & (distance > fovea) for a in (i, -i) for b in (j, -j)]
    corners = [1.5 * quadrant / distance.clip(min=1) for quadrant in quadrants]
    return torch.tensor(np.vstack([np.eye(len(i))[distance <= fovea], sides, corners]), dtype=torch.float32)


class QNetwork(nn.Module):
    """Encodes every cell with the same weights, then the view, the rest and the text with a duelling MLP."""

    def __init__(self, args: Args, envs: Any, feature_count: int = 2 * TEXT_SIZE) -> None:
        super().__init__()
        self.is_pixels, self.cell_count, width = envs.is_pixels, envs.cell_count, args.hidden_size
        view_shape = envs.view_shape[::-1] if self.is_pixels else envs.view_shape
        self.pooling = nn.Buffer(build_pooling_matrix(view_shape, args.fovea), persistent=False)
        if self.is_pixels:
            self.cell: Any = nn.Sequential(nn.Linear(TILE * TILE, 32), nn.ReLU(inplace=True), nn.Linear(32, CELL_SIZE))
            rest_size = (9 * 9 - self.cell_count) * CELL_SIZE
        else:
            self.cell = CodeEmbedding(envs.code_count, CELL_SIZE)
            self.cell.weight.data *= 0.2
            self.cell.weight.data[envs.background] = 0  # the commonest cell would dominate the pooled sums
            rest_size = envs.single_observation_space.shape[0] - self.cell_count
        self.body = nn.Sequential(
            *(nn.Linear(len(self.pooling) * CELL_SIZE + rest_size + feature_count, width), nn.LayerNorm(width)),
            *(nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
        )
        self.head = nn.Linear(width, 1 + int(envs.single_action_space.n))
        self.head.weight.data *= 0.01
        self.head.bias.data *= 0

    def forward(self, obs: Tensor, text: Tensor) -> Tensor:
        if self.is_pixels:
            tiles = obs.view(-1, TILE * TILE).float().sub_(80).div_(40)  # to about [-2, 4]
            view, rest = self.cell(tiles).view(len(obs), -1, CELL_SIZE).tensor_split([self.cell_count], dim=1)
        else:
            view, rest = self.cell(obs[:, : self.cell_count].long()), obs[:, self.cell_count :].float().log1p()
        output = self.head(self.body(torch.cat([(self.pooling @ view).flatten(1), rest.flatten(1), text], dim=1)))
        value, advantages = output[:, :1], output[:, 1:] / 4  # scaled down, as Adam's steps are large for rare actions
        return advantages + (value - advantages.mean(dim=1, keepdim=True))


def build_inputs(args: Args, obs: np.ndarray, captions: Any, goals: Any, *others: Any) -> tuple[Tensor, Tensor]:
    """The observations, and the features of captions, goals and `others`. An input that is switched off is zeroed."""
    text = np.hstack([np.multiply(captions, args.caption_input), np.multiply(goals, args.goal_input), *others])
    return torch.as_tensor(flatten_observations(obs), device=args.device), torch.tensor(text).half().to(args.device)


@torch.no_grad()
def select_actions(q_network: QNetwork, obs: Tensor, text: Tensor) -> Tensor:
    return q_network(obs, text).argmax(dim=1)


# Exploration
def compute_schedules(args: Args, step: int) -> tuple[float, float]:
    """The factor of everything that decays to --fade-to, and epsilon."""
    decay = float(np.interp(step, [0, args.fade_steps], [1, args.fade_to]))
    return decay, float(np.interp(step, [0, args.exploration_steps], [args.start_e, decay * args.end_e]))


class Explorer:
    """Epsilon-greedy actions, and random moves that are repeated for 2 to 11 steps."""

    state_names = ("repeated_moves", "remaining_steps")

    def __init__(self, envs: Any, rng: np.random.Generator) -> None:
        self.envs, self.rng = envs, rng
        self.repeated_moves, self.remaining_steps = np.zeros((2, envs.num_envs), np.int64)

    def sample_random_actions(self, actions: np.ndarray, epsilon: float) -> np.ndarray:
        random_actions = self.rng.integers(self.envs.single_action_space.n, size=len(actions))
        return np.where(self.rng.random(len(actions)) < epsilon, random_actions, actions)

    def sample_repeated_moves(self, actions: np.ndarray, probability: float) -> np.ndarray:
        starts = (self.remaining_steps == 0) & (self.rng.random(len(actions)) < probability)
        self.repeated_moves[starts] = self.rng.choice(self.envs.moves, starts.sum())
        self.remaining_steps[starts] = self.rng.integers(2, 12, starts.sum())
        is_repeating = self.remaining_steps > 0
        self.remaining_steps[is_repeating] -= 1
        return np.where(is_repeating, self.repeated_moves, actions)

    def sample_goal_actions(
        self, args: Args, actions: np.ndarray, info: Info, goal_rewards: np.ndarray, rates: np.ndarray, decay: float
    ) -> np.ndarray:
        """Replace some actions by a goal's, drawn in proportion to its reward. --aim-e fades as `rates` near 1."""
        targets = np.column_stack([info["target"], np.ones(len(actions))]).argmax(axis=1)  # the last stands for nothing
        phrase_actions = self.envs.phrase_actions[targets]  # (num_envs, num_phrases), or -1
        weights = goal_rewards * (phrase_actions >= 0)
        is_aimed = NAMES_TARGET[targets] | (args.aim_after_change & info["action"]["took_effect"])[:, None]
        aim_weights = weights * is_aimed * (1 - rates.astype(np.float32))
        probabilities = decay * args.goal_e * weights / weights.sum(axis=1, keepdims=True).clip(min=1e-9)
        probabilities += args.aim_e * aim_weights / aim_weights.sum(axis=1, keepdims=True).clip(min=1)
        is_reached = probabilities.cumsum(axis=1) > self.rng.random((len(actions), 1))
        return np.where(is_reached[:, -1], phrase_actions[np.arange(len(actions)), is_reached.argmax(axis=1)], actions)


# Update
def update_q_network(args: Args, q_network: Any, target_network: Any, optimizer: Any, batch: Any) -> dict[str, Tensor]:
    """One step of DQN. With --double-q, the target network values the next action but does not select it."""
    obs, text, next_obs, next_text, actions, returns, discounts, is_valid = batch
    q_values = q_network(obs, text)
    q_taken = q_values.gather(1, actions[:, None])[:, 0]
    with torch.no_grad():
        next_q_values = target_network(next_obs, next_text)
        next_actions = (q_network(next_obs, next_text) if args.double_q else next_q_values).argmax(dim=1)
        td_target = returns + discounts * next_q_values.gather(1, next_actions[:, None])[:, 0]
        td_target -= args.action_gap * (q_values.amax(dim=1) - q_taken)  # advantage learning
    loss = (is_valid * F.huber_loss(q_taken, td_target, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"losses/td_loss": loss.detach(), "losses/q_values": q_taken.detach().mean()}


@torch.no_grad()
def update_target_network(target_network: QNetwork, q_network: QNetwork, tau: float) -> None:
    for target, online in zip(target_network.parameters(), q_network.parameters(), strict=True):
        target.lerp_(online, tau)


# Evaluation and training
def load_policy(args: Args, checkpoint: dict[str, Any], num_envs: int, llm: Any = None) -> tuple[Any, Policy]:
    """Evaluation environments, and the checkpoint's agent for one episode in each: steps 1 to 3 of `main`."""
    envs, rng = make_envs(args, num_envs, evaluation=True), np.random.default_rng(args.seed)
    facts = list(get_facts(envs.reset(seed=0)[1], SUBJECTS))
    caption_encoder = TextEncoder(args, facts, checkpoint["caption_encoder"])
    phrase_encoder = TextEncoder(args, PHRASES, checkpoint["phrase_encoder"])
    goal_source = GoalSource(args, checkpoint["scores"], llm)
    goal_reward = GoalReward(args, phrase_encoder, goal_source, num_envs)
    goal_reward.achievement_rates[:] = checkpoint["goal_reward"]["achievement_rates"].numpy()
    q_network = QNetwork(args, envs).to(args.device)
    q_network.load_state_dict(checkpoint["target_network"])

    def decide(obs: np.ndarray, info: Info) -> Decision:
        transition_captions = caption_transitions(args, info, rng)
        goal_reward.mark_achieved(transition_captions, info)
        captions = caption_states(info, SUBJECTS)
        goals = goal_source.suggest_goals(captions, info)
        goal_features = goal_reward.compute_goal_rewards(goals) @ phrase_encoder.features
        inputs = build_inputs(args, obs, caption_encoder.encode_sums(captions), goal_features)
        return Decision(q_network(*inputs), captions, goals, np.array([*PHRASES, ""])[transition_captions])

    return envs, decide


def main(args: Args) -> dict[str, Any]:
    with Run(SCRIPT, args, f"crafter_{args.goals}") as run:
        check_args(args)
        rng = np.random.default_rng(args.seed)
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=get_world_seeds(args.seed, range(args.num_envs)))
        replay_buffer = ReplayBuffer(args, torch.as_tensor(flatten_observations(obs)))
        q_network = QNetwork(args, envs).to(args.device)
        target_network = copy.deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        update = CapturedUpdate(update_q_network, args, q_network, target_network, optimizer)  # a CUDA graph on a GPU
        explorer = Explorer(envs, rng)

        facts = list(get_facts(info, SUBJECTS))
        scores = load_scores(args.goals_file, run.checkpoint, facts)
        caption_encoder = TextEncoder(args, facts, run.checkpoint.get("caption_encoder"))
        phrase_encoder = TextEncoder(args, PHRASES, run.checkpoint.get("phrase_encoder"))
        llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device, args.llm_budget)
        if scores is None and args.goals == "llm" and args.ask != "generate":
            with llm.exclusive():
                scores = ask_per_fact(args, llm, phrase_encoder)
        goal_source = GoalSource(args, scores or {}, llm)
        goal_source.suggest_goals(caption_states(info, SUBJECTS), info)  # the first answers of --ask generate
        goal_reward = GoalReward(args, phrase_encoder, goal_source, args.num_envs)
        audit = GoalAudit(goal_reward.match_goal, PHRASES)
        if args.goals == "llm":
            audit.check_goals(goal_reward.known_goals, functools.partial(ground_goal, phrase_encoder))

        components = dict(q_network=q_network, target_network=target_network, optimizer=optimizer, rng=rng, llm=llm)
        components.update(replay_buffer=replay_buffer, explorer=explorer, goal_reward=goal_reward, audit=audit)
        components.update(caption_encoder=caption_encoder, phrase_encoder=phrase_encoder)
        run.start(envs, components, scores=goal_source.scores)  # restores them if resuming, and saves them
        obs, info = envs.get_observation()
        losses: dict[str, Tensor] = {}

        while run.global_step < args.total_timesteps and not run.stop_requested:
            # 1-3. Caption the states, get their goals, and drop those that this episode has achieved.
            captions = caption_states(info, SUBJECTS)
            goals = goal_source.suggest_goals(captions, info)
            goal_rewards = goal_reward.compute_goal_rewards(goals)  # (num_envs, num_phrases)
            goal_features = goal_rewards @ phrase_encoder.features
            inputs = build_inputs(args, obs, caption_encoder.encode_sums(captions), goal_features)
            goal_rewards = goal_reward.weight_by_rarity(goal_rewards)

            # Act and explore.
            decay, epsilon = compute_schedules(args, run.global_step)
            actions = select_actions(q_network, *inputs).cpu().numpy()
            actions = explorer.sample_random_actions(actions, epsilon)
            actions = explorer.sample_repeated_moves(actions, decay * args.roam_e)
            rates = goal_reward.achievement_rates
            actions = explorer.sample_goal_actions(args, actions, info, goal_rewards, rates, decay)
            next_obs, env_rewards, terminations, truncations, next_info = envs.step(actions)

            # 4. Caption the transitions, and reward those that match a goal from before the step.
            final_info = next_info["final_info"]  # from before any autoreset
            transition_captions = caption_transitions(args, final_info, rng)
            rewards = goal_reward.compute_rewards(goal_rewards, transition_captions)
            goal_reward.mark_achieved(transition_captions, final_info)
            goal_reward.end_episodes(terminations | truncations)
            # Two additions: a bonus for the change in the log item counts (--stock-reward), and --idle-cost.
            gains = np.log(final_info["counts"].clip(min=1) / info["counts"].clip(min=1)).sum(axis=1)
            bonuses = args.stock_reward * np.where(rewards > 0, gains.clip(min=0), gains.clip(max=0))
            idle_costs = np.where((rewards == 0) & ~np.isin(actions, envs.moves), args.idle_cost, 0)
            replay_buffer.add(*inputs, actions, rewards - idle_costs + bonuses, terminations, truncations)

            # 5. Learn with DQN.
            if replay_buffer.step_count > max(args.learning_starts, args.num_envs * args.n_step):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    losses = update(replay_buffer.sample(rng))
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    update_target_network(target_network, q_network, args.tau)

            audit.record(goals, info, transition_captions, rewards)
            if run.finish_iteration(env_rewards, rewards, next_info):  # true every 10,000 steps
                scalars = {"charts/epsilon": epsilon, "llm/queries": llm.query_count, "llm/cache_hits": llm.hit_count}
                for tag, value in (scalars | losses | run.pop_episode_charts()).items():
                    run.writer.add_scalar(tag, value, run.global_step)
                run.log_sample(captions, goals, np.array([*PHRASES, ""])[transition_captions], rewards)
            obs, info = next_obs, next_info

        policy_loader = functools.partial(load_policy, args, run.finish_training(), llm=llm)
        results = evaluate_policy(args, policy_loader, run.directory, on_step=audit.observe_evaluation)
        return run.write_summary(results | {"llm_queries": llm.query_count} | audit.summarize())


if __name__ == "__main__":
    main(parse_args(Args))
