# The losses and unroll of the EAGLE-3 paper.
unroll: 7
losses: {soft_ce: 1.0}
train_output: true
clip: 0.5
prime: false
