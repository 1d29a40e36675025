"""Entry point for `python -m fmri_tcca`."""

from fmri_tcca.cli import main

if __name__ == "__main__":
    main()
