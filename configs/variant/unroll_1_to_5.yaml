# @package _global_
train: {unroll: 5, unroll_start: 1}
