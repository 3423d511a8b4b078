"""Worker processes that build batches in shared memory. They need Linux; elsewhere a pipeline uses threads."""
