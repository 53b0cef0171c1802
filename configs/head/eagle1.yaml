kind: eagle1
