# Shared by every command. Defaults stand in eagle/config.py; the files here only choose among them.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
  callbacks:
    guard:
      _target_: eagle.cli.GuardMultirun
  help:
    template: |
      usage: drafthead ${hydra.job.config_name} [group=option ...] [key=value ...]

      Groups:
      $APP_CONFIG_GROUPS
      Keys, with their defaults (null: chosen for you; docs/config.md explains each):

      $CONFIG
