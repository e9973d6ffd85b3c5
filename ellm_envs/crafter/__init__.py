"""The Crafter simulator. Its vocabulary is in `ellm_envs.crafter_names`."""
