mode: dynamic_tree
