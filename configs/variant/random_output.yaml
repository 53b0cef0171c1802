# @package _global_
train: {random_output: true}
