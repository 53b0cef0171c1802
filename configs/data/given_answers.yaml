# Train on the answers that the rows give, instead of having the target rewrite them.
answers: keep
