"""A job's runners on a Ray cluster. The journal and all scheduling stay with the driver.

`connection`, `staff` and `remote` run in the driver; `agent` runs on the nodes, beside each runner.
Only `connection` may be imported without the `ray` extra.
"""
