"""What `verify` needs beside the inputs that all commands have."""
