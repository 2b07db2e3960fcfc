"""Private. The command line's options, and what each command does with them."""
