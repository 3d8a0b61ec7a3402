"""Tables of Arrow batches: Parquet, Feather, Arrow streams and batches in memory."""
