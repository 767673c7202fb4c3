"""What a model needs of its device's memory, and the cache that the rest can hold."""
