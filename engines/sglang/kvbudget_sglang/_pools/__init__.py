"""From two readings of free memory to the pools."""
