"""The codes of Crafter's symbolic view, at their documented import path."""

from ellm_envs.crafter.render import CODES

__all__ = ["CODES"]
