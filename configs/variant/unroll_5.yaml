# @package _global_
train: {unroll: 5}
