"""Tables whose columns have types: Parquet, Arrow, and batches in memory."""
