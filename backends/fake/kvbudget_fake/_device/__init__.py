"""One process's view of a card: its context and allocator, behind the backend contract."""
