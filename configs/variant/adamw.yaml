# @package _global_
train: {optimiser: adamw}
