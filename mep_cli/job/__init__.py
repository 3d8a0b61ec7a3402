"""What was asked, frozen and typed. Nothing here opens a file."""
