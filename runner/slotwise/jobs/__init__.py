"""Batch jobs: rows in, rows out.

The engine (job, survey, agenda, flight, journal, output) knows a kind of job only through task.py.
Rows with a recipe are one kind: recipe, prompts, chaining and answers.
OpenAI batch lines are the other: batch_lines and lines_task.
"""
