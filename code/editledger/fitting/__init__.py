"""What a recipe works with while it fits."""
