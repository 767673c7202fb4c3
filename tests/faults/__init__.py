"""What real deployments do to the services."""
