"""The commands, one a file. Only this package prints, and it imports the rest late."""
