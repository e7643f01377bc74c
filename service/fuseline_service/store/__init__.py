"""What outlives the process: uploads, model records and caches, as keyed objects."""
