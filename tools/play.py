"""Play Crafter or Housekeep from the keyboard, and see why each step is rewarded.

python tools/play.py
python tools/play.py --goals-file goals.json --seed 3
python tools/play.py --env housekeep
python tools/play.py --checkpoint runs/first
"""

import dataclasses
import functools
import itertools
import os
from pathlib import Path
from typing import Any, Literal

import tyro

import ellm_dqn_housekeep
from ellm_envs.crafter_names import PAIR_OF_DO, PHRASES, RULES, TOOLS
from ellm_envs.text_panel import draw_text_panel
from ellm_utils.agent import Agent, Episode
from ellm_utils.checkpoint import Checkpoint, read_checkpoint
from ellm_utils.cli import exit_on_error, require
from ellm_utils.files import SHIPPED_DIRECTORY
from ellm_utils.goals_file import normalize_text, read_scores

os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
import pygame  # noqa: E402 (it reads that variable on import)

WINDOW_HEIGHT = 512
AGENT_STEPS_PER_SECOND = 8
SHOWN_CAPTION_COUNT = 4  # for a typed goal
MAX_GOAL_LENGTH = 60

# Each key's action, by pygame's name for the key. "{}" stands for the thing faced.
CRAFTER_KEYS = {
    **dict(a="move_left", d="move_right", w="move_up", s="move_down"),
    **dict(left="move_left", right="move_right", up="move_up", down="move_down"),
    **dict(space="do", tab="sleep", z="noop"),
    **dict(c="chop {}", m="mine {}", e="eat {}", k="attack {}", j="drink {}"),
    **dict(r="place stone", t="place crafting table", f="place furnace", p="place plant"),
    **{str(number): f"make {tool}" for number, tool in enumerate(TOOLS, 1)},
}
HOUSEKEEP_KEYS = {
    **dict(w="forward", a="turn left", d="turn right", r="look up", f="look down", space="grab or release"),
    **dict(up="forward", left="turn left", right="turn right"),
}
KEY_HELP = {
    "crafter": "WASD move. Space acts on the thing faced; or choose a verb for it: C chop, M mine, E eat, K attack, "
    "J drink. Place: T table, R stone, F furnace, P plant. Make: 1-3 pickaxes, 4-6 swords. Tab sleep. Z wait.",
    "housekeep": "W forward. A and D turn. R and F look up and down. Space grab or release.",
}
COMMAND_HELP = "H hand over to the agent, or take back. G type a goal. N new episode. Esc quit."


@dataclasses.dataclass
class Args:
    """The game waits for each key. No language model is loaded."""

    env: Literal["crafter", "housekeep"] | None = None
    """the game (default: that of --checkpoint, or else Crafter)"""
    checkpoint: Path | None = None
    """the run directory or agent that can take over; it sets the rules and the goals (default: the shipped agent)"""
    goals_file: str | None = None
    """a goals.json (default: the agent's own goals, or the shipped ones)"""
    seed: int = 0
    """the first world; each new episode takes the next"""
    script: Path | None = None
    """the edited script that trained the agent, if it is neither installed nor in the working directory"""
    scene: str | None = None
    """a Housekeep scene, or a home's .toml file (default: the agent's, or the built-in home)"""
    episode: int | None = None
    """an index into that scene's episodes"""
    data_dir: str | None = None
    """a directory with Housekeep's files (default: download them)"""


def load_trained_agent(args: Args, checkpoint: Checkpoint, flags: dict[str, Any]) -> Agent:
    """With --goals-file, those goals replace the ones that the agent was trained on."""
    require(args.env in (None, checkpoint["env"]), f"{args.checkpoint} plays {checkpoint['env']}, not {args.env}")
    agent = Agent(checkpoint, args.script, flags)
    if args.goals_file:
        require(getattr(agent.args, "goals", "") == "llm", "--goals-file needs an agent that had a model's goals")
        facts = agent.script.get_facts(agent.envs.get_observation()[1], agent.envs.subjects)
        scores = read_scores(args.goals_file, [*facts] if checkpoint["env"] == "crafter" else None)
        agent = Agent(checkpoint | {"scores": scores}, args.script, flags)
    return agent


def load_untrained_robot(args: Args, flags: dict[str, Any]) -> Episode:
    """No Housekeep agent is shipped, so this one only captions and rewards."""
    require(args.goals_file or not args.scene, "--scene needs a --goals-file or a --checkpoint for that home")
    path = args.goals_file or str(SHIPPED_DIRECTORY / "goals/housekeep.json")
    script_args = ellm_dqn_housekeep.Args(goals_file=path, **flags)
    checkpoint = {"agent_keys": ["scores"], "scores": read_scores(path)}
    return Episode(script_args, functools.partial(ellm_dqn_housekeep.load_policy, script_args, checkpoint))


class Game:
    """The episode and the state of the keyboard interface. Nothing here needs a display."""

    def __init__(self, args: Args) -> None:
        require(args.seed >= 0, "--seed must be at least 0")
        flags = {name: value for name in ("scene", "episode", "data_dir") if (value := getattr(args, name)) is not None}
        self.episode: Episode
        if args.env == "housekeep" and not args.checkpoint:
            self.env_name, self.episode = args.env, load_untrained_robot(args, flags)
        else:
            checkpoint = read_checkpoint(args.checkpoint or SHIPPED_DIRECTORY / "agent.pt", flags)
            self.env_name, self.episode = checkpoint["env"], load_trained_agent(args, checkpoint, flags)
        require(self.env_name in KEY_HELP, f"there are keys only for Crafter and Housekeep, not for {self.env_name}")
        self.seeds = itertools.count(args.seed)
        self.is_running = True
        self.is_agent_playing = False
        self.typed_text: str | None = None  # the goal that is being typed
        self.message: dict[str, str] = {}
        self.start_episode()

    def start_episode(self) -> None:
        self.episode.reset(next(self.seeds))
        self.frame = self.episode.render()

    def take_step(self, action: str | None) -> None:
        """Take the named action, or else the agent's. After the episode's end, its last frame stays on show."""
        if not self.episode.done:
            self.episode.step(action)
        if not self.episode.done:
            self.frame = self.episode.render()

    def get_action(self, key: str) -> str | None:
        """The name of the action that `key` stands for, if any."""
        envs = self.episode.envs
        if self.env_name == "housekeep":
            return HOUSEKEEP_KEYS.get(key)
        if key not in CRAFTER_KEYS:
            return None
        faced = "".join(itertools.compress(envs.subjects["target"], envs.unwrapped.get_observation()[1]["target"][0]))
        action = CRAFTER_KEYS[key].format(faced)
        # The game has either Crafter's own 17 actions or the verb-noun pairs, so each has a name in the other set.
        synonym = PAIR_OF_DO.get(faced) if action == "do" else RULES.get(action)
        return next(name for name in (action, synonym, "noop") if name in envs.action_names)

    def match_typed_goal(self, goal: str) -> dict[str, str]:
        """The captions that are nearest to `goal`, and which of them it would reward."""
        matcher, envs = self.episode.decision.matcher, self.episode.envs
        if not matcher:
            return {"Your goal": "This agent's reward has no goals."}
        captions = PHRASES
        if self.env_name == "housekeep":
            captions = tuple(ellm_dqn_housekeep.list_phrases(envs.objects, envs.places).flat)
        cosines = dict(zip(captions, matcher.encoder.embed(captions) @ matcher.encoder.embed_text(goal)))
        ranking = sorted(captions, key=lambda caption: -cosines[caption])
        matches = [caption for caption in ranking if matcher.match(goal, caption)]
        others = [caption for caption in ranking if caption not in matches][:SHOWN_CAPTION_COUNT]
        lists = {"Would match": matches, "Would not": others}
        return {"Your goal": goal} | {
            heading: ", ".join(f"{caption} {cosines[caption]:.2f}" for caption in shown) or "no caption"
            for heading, shown in lists.items()
        }

    def edit_goal(self, key: str, character: str) -> None:
        text = self.typed_text or ""
        if key in ("return", "enter", "escape"):
            self.typed_text = None
            if key != "escape" and text.strip():
                self.message = self.match_typed_goal(normalize_text(text))
        elif key == "backspace":
            self.typed_text = text[:-1]
        elif character.isprintable():
            self.typed_text = (text + character)[:MAX_GOAL_LENGTH]

    def handle_key(self, key: str, character: str) -> None:
        if self.typed_text is not None:
            self.edit_goal(key, character)
        elif key == "escape":
            self.is_running = False
        elif key == "g":
            self.typed_text = ""
        elif key == "n":
            self.start_episode()
        elif key == "h" and isinstance(self.episode, Agent):
            self.is_agent_playing = not self.is_agent_playing
        elif key == "h":
            self.message = {"Agent": "There is none. Train one, and name its directory with --checkpoint."}
        elif not self.is_agent_playing and (action := self.get_action(key)):
            self.take_step(action)

    def describe(self) -> dict[str, str]:
        player = "the agent" if self.is_agent_playing else "you"
        sections = {"Player": "The episode is over. Press N." if self.episode.done else player}
        sections |= self.episode.describe()
        if self.typed_text is None:
            sections |= self.message
        else:
            sections["Your goal"] = f"{self.typed_text}_   (Enter compares it with every caption)"
        return sections | {"Keys": KEY_HELP[self.env_name], "Commands": COMMAND_HELP}


def draw_game(game: Game) -> pygame.Surface:
    """The frame, enlarged to a fixed width, and the text panel."""
    frame = pygame.surfarray.make_surface(game.frame.swapaxes(0, 1))
    panel = pygame.surfarray.make_surface(draw_text_panel(game.describe(), WINDOW_HEIGHT).swapaxes(0, 1))
    frame = pygame.transform.smoothscale_by(frame, max(WINDOW_HEIGHT / frame.width, 1))
    surface = pygame.Surface((frame.width + panel.width, WINDOW_HEIGHT))
    surface.blits([(frame, (0, (WINDOW_HEIGHT - frame.height) // 2)), (panel, (frame.width, 0))])
    return surface


def open_display() -> None:
    """Without a display, SDL falls back to a driver that shows nothing. That is accepted only if it was asked for."""
    os.environ.setdefault("XDG_RUNTIME_DIR", "/")  # or else Wayland's library prints an error while SDL probes it
    pygame.display.init()
    is_visible = pygame.display.get_driver() not in ("dummy", "offscreen")
    require(is_visible or os.environ.get("SDL_VIDEODRIVER"), "there is no display; tools/enjoy.py records a video")


@exit_on_error(OSError, pygame.error)
def main(args: Args) -> Game:
    open_display()
    game = Game(args)
    screen = pygame.display.set_mode(draw_game(game).size)
    pygame.display.set_caption("ELLM")
    pygame.key.set_repeat(250, 120)
    clock = pygame.time.Clock()
    while game.is_running:
        screen.blit(draw_game(game))
        pygame.display.flip()
        is_agent_acting = game.is_agent_playing and game.typed_text is None and not game.episode.done
        clock.tick(AGENT_STEPS_PER_SECOND if is_agent_acting else 60)
        if is_agent_acting:
            game.take_step(None)
        for event in pygame.event.get():
            if event.type == pygame.KEYDOWN:
                game.handle_key(pygame.key.name(event.key), event.unicode)
            elif event.type == pygame.QUIT:
                game.is_running = False
    return game


if __name__ == "__main__":
    main(tyro.cli(Args))
