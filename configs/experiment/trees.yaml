# @package _global_
# A chain against a static and a dynamic tree, all of depth 5.
decode:
  depth: 5
hydra:
  sweeper:
    params:
      decode: chain,static_tree,dynamic_tree
