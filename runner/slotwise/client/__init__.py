"""slotwise from Python: `with slotwise.open(MODEL) as model`, or `async with`."""
