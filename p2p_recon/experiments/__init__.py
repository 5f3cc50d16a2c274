"""Running a scenario, a sweep or a fault check, and what each leaves behind."""
