"""The `moesplit` command, its subcommands that are not services, and the supervisor of `serve`."""
