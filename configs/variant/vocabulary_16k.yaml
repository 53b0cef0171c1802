# @package _global_
head: {draft_vocab_size: 16384}
