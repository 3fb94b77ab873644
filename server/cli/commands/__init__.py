"""The subcommands of `octavo`."""
