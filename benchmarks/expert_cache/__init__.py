"""Replays a real model's routing through the cache of experts, and through simpler ones."""
