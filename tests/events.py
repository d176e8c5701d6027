from slotwise_protocol.messages import Advanced


def spelled_out(events):
    """With a delta for each row of an `Advanced`, so that a test can follow one request."""
    return [e for event in events for e in (event.deltas() if type(event) is Advanced else [event])]
