"""What ``kvbudget profile`` runs: a transformers model's dummy batch, or the user's function."""
