"""The Hydra config tree, installed as `eagle.configs`."""
