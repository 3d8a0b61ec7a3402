"""Tables whose cells are text: CSV and its kin, and JSON Lines."""
