"""The subcommands of `ncnnq`: each module holds one function of its own name."""
