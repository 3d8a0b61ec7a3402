"""What the commands do, one file a command, and the stages that they share."""
