"""Packages, images, deployments and examples."""
