"""``python -m driftbayes``."""

from driftbayes.cli import main

if __name__ == "__main__":
    main()
