"""What an entry may say, and the names of measures."""
