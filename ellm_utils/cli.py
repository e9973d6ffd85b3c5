"""Command-line plumbing: parsing, validation, and errors as one line."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import pydantic
import torch
import tyro

from ellm_utils.memory import get_available_memory


def fail(message: str, cause: BaseException | str = "") -> NoReturn:
    sys.exit(f"error: {message}" + (f" ({' '.join(str(cause).split())[:200]})" if str(cause) else ""))


def require(condition: object, message: str) -> None:
    if not condition:
        fail(message)


@contextlib.contextmanager
def exit_on_error(*error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        fail(str(error))


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_defaults(args: Any, names: str, reason: str) -> None:
    """Exit if one of the flags in the space-separated `names` is given. It would be recorded, but have no effect."""
    for name in names.split():
        require(getattr(args, name, None) == getattr(type(args), name, None), f"{format_flag(name)} {reason}")


def validate_args(args: Any) -> None:
    """Check the ranges that the fields of `args` declare, and that `args.device` exists."""
    try:
        pydantic.TypeAdapter(type(args)).validate_python(vars(args))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fail(f"{format_flag(str(first['loc'][0]))} {first['input']}: {first['msg'].lower()}")
    message = f"--exp-name {args.exp_name!r} may hold only up to 100 letters, digits, spaces and . _ + = -"
    require(re.fullmatch(r"\w[\w .+=-]{0,99}", args.exp_name or "default"), message)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    require(args.device in devices, f"--device {args.device} is not available; this machine has {', '.join(devices)}")


def require_memory(byte_count: int, consumer: str, device: str = "cpu") -> None:
    available = get_available_memory() if device == "cpu" else torch.cuda.mem_get_info(device)[0]
    sizes = f"{byte_count / 1e9:.1f} GB of memory on {device}, and {available / 1e9:.1f} GB is available"
    require(byte_count <= available, f"{consumer} needs {sizes}")


def parse_flags(args_type: Any, argv: list[str] | None, defaults: dict[str, Any]) -> Any:
    """The command line over `defaults`, of which those that `args_type` lacks are ignored."""
    known = {name: value for name, value in defaults.items() if name in args_type.__dataclass_fields__}
    return tyro.cli(args_type, args=argv, default=args_type(**known))
