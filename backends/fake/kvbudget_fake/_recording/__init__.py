"""Recording what a command does to fake cards, and replaying it for `kvbudget fit`."""
