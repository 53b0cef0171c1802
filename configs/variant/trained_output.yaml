# @package _global_
train: {train_output: true}
