"""Drop-ins for inference engines' own memory code. None of them imports its engine."""
