"""Decides what each step runs. Plain Python over arrays, with no torch."""
