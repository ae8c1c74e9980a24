"""A process that stands for one rank of an engine's start-up, with its kernel libraries."""
