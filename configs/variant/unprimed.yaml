# @package _global_
train: {prime: false}
