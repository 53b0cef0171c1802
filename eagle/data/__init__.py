"""Conversations -> token ids and masks -> the target's answers and features."""
