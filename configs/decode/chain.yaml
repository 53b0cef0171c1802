mode: chain
