# @package _global_
train: {losses: {lk: 1}}
