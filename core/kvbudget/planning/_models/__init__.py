"""From a model's files to its shapes: layers, parameters and cache, on each rank."""
