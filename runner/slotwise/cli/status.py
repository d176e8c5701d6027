"""Exit statuses. A wrong command line gives 2."""

STOPPED = 1
ROWS_FAILED = 3
INTERRUPTED = 130
TERMINATED = 143
