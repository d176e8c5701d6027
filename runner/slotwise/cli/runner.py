"""slotwise runner"""

import signal

from slotwise.cli.flags import Loading, ModelName, with_groups


@with_groups
def runner(model: ModelName, loading: Loading) -> None:
    """Run the runner alone, on standard input and output, for any supervisor."""
    from slotwise.cli.pull import fetch

    settings = loading.settings()
    path = fetch(model)
    # A Python handler would wait for native code to return.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    from slotwise.engine.main import main

    main(path, settings)
