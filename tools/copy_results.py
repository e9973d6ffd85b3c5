"""Copy the shipped goals and agent into a directory, so that the documented commands run without a checkout.

python tools/copy_results.py
"""

import dataclasses
import shutil
from pathlib import Path

import tyro

from ellm_utils.cli import exit_on_error, require
from ellm_utils.files import SHIPPED_DIRECTORY


@dataclasses.dataclass
class Args:
    """After an installation, run this as `python -m ellm_tools.copy_results`."""

    out: Path = Path("results")
    """the directory to create"""


@exit_on_error(OSError)
def main(args: Args) -> None:
    require(not args.out.exists(), f"{args.out} exists already")
    shutil.copytree(SHIPPED_DIRECTORY, args.out)
    print(f"Files are in {args.out}")


if __name__ == "__main__":
    main(tyro.cli(Args))
