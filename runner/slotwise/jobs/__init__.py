"""Batch jobs: rows in, rows out.

The engine (job, survey, agenda, flight, journal, output) knows a kind of job only through task.py.
`slotwise batch` is one kind: recipe, prompts, chaining and answers.
"""
