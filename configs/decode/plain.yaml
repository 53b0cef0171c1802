mode: plain
