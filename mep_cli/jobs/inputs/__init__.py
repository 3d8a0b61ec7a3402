"""From the arguments that name inputs to chunks of checked rows."""
