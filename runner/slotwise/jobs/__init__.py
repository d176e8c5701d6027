"""Batch jobs: rows in, rows out.

job, survey, agenda, journal and output know a kind of job only through task.py.
There are two kinds: recipe_task (with recipe, prompts, template and chaining) and batch_lines.
"""
