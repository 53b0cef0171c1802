kind: eagle3
