"""Schedules jobs and writes the data set. Imports torch only to run jobs in-process."""
