"""Simulators as Gymnasium environments. They report facts; the scripts turn those into words."""

import gymnasium as gym

gym.register(
    "EllmCrafter-v0",
    entry_point="ellm_envs.crafter.env:CrafterEnv",
    vector_entry_point="ellm_envs.crafter.env:CrafterVectorEnv",
)
gym.register(
    "EllmHousekeep-v0",
    entry_point="ellm_envs.housekeep.env:HousekeepEnv",
    vector_entry_point="ellm_envs.housekeep.env:HousekeepVectorEnv",
)
