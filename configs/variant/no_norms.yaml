# @package _global_
head: {fc_norm: false, norm_output: false}
