# @package _global_
train: {losses: {soft_ce: 1, regression: 1}}
