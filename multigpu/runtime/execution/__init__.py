"""Running work on an executor: plans, runs on all ranks at once, retries and the watchdog."""
