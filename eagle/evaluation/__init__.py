"""Measuring a head: acceptance, and speed against plain decoding."""
