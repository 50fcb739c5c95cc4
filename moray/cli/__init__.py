"""Internal: the `moray` command, with a module for each subcommand."""
