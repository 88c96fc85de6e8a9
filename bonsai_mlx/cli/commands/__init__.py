"""The commands: a module for each, whose click command is the function `command`."""
