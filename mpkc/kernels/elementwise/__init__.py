"""Formulas that no other task takes in."""
