"""Tables of text: CSV and its like, and JSON Lines."""
