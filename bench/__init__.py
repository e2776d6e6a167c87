"""Times jaxloss beside a copy floor and the installed peers. Run `python -m bench --help`."""
