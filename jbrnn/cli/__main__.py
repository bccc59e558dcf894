"""`python -m jbrnn.cli`, for where the `jbrnn` script is not on the path."""

from jbrnn.cli import main

if __name__ == "__main__":
    main()
