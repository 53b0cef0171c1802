mode: static_tree
