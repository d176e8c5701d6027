"""What HTTP, Python and batch jobs share between a caller's words and the supervisor. No IO."""
