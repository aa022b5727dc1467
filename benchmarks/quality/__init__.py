"""What each method costs in accuracy, and in time."""
