"""What a model needs of some machines, and how fast it would run on them."""
