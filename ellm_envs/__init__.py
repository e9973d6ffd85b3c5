"""Simulators as Gymnasium environments. They report facts; the scripts turn those into words."""

import gymnasium as gym

gym.register(
    "EllmCrafter-v0",
    entry_point="ellm_envs.crafter_env:CrafterEnv",
    vector_entry_point="ellm_envs.crafter_env:CrafterVectorEnv",
)
gym.register(
    "EllmHousekeep-v0",
    entry_point="ellm_envs.housekeep_env:HousekeepEnv",
    vector_entry_point="ellm_envs.housekeep_env:HousekeepVectorEnv",
)
