"""Serve a model with a real engine until Ctrl-C. Other flags go to the engine itself."""

import argparse
import signal
import sys
import time

from .install import install
from .processes import EngineError, failure
from .releases import RELEASES
from .start import MODEL, start


def main() -> None:
    parser = argparse.ArgumentParser("engines", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", choices=RELEASES)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--port", type=int, help="the service's; by default a free one")
    parser.add_argument("--protocol", help="which of the release's services to start")
    parser.add_argument("--install-only", action="store_true", help="install it, and stop")
    options, flags = parser.parse_known_args()
    release = RELEASES[options.name]
    if options.install_only:
        install(release)
        return
    print(f"Starting {release.name}, which takes a minute or two", file=sys.stderr)
    with start(
        release, flags, protocol=options.protocol, model=options.model, port=options.port
    ) as engine:
        url = engine.address if "://" in engine.address else f"grpc://{engine.address}"
        print(f"ready {url} protocol={engine.protocol} log={engine.log}")
        sys.stdout.flush()
        while not engine.has_ended():
            time.sleep(1)
        raise failure(f"{release.name} ended", engine.log)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except EngineError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
