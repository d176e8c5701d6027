"""Batch jobs: rows in, rows out.

launch runs a job on a source of rows and a host of its model. It, job, survey, agenda, journal
and output know a kind of job only through task.py.
"""
