"""Distilling a head: the unroll, the losses and the loop."""
