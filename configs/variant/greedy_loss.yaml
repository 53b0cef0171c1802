# @package _global_
train: {losses: {soft_ce: 0.5, greedy_ce: 0.5}}
