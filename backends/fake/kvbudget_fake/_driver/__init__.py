"""The driver: a machine of cards, and the books of who holds how much of each."""
