"""What is known of models: the described families, and guesses for the rest."""
