"""What ops, formulas and tasks compute, each written once over a number system: floats, or the search's fields."""
