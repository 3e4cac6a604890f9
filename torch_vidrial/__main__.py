import sys

from torch_vidrial.cli import main

if __name__ == "__main__":
    sys.exit(main())
