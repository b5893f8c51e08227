"""The samples and notebooks that come with ckptlab: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def _folder(name: str) -> Path:
    installed = PACKAGE / "_bundled" / name
    return installed if installed.is_dir() else PACKAGE.parent / name


def samples() -> dict[str, Path]:
    """The folder of each sample checkpoint, by name."""
    folders = sorted(_folder("sample_ckpts").glob("[!.]*"))
    return {path.name: path for path in folders if path.is_dir() and path not in (programs(), run())}


def programs() -> Path:
    """A sample of Paddle's static sharding programs, which is no checkpoint."""
    return _folder("sample_ckpts") / "programs"


def run() -> Path:
    """A sample run of several steps, in which one layer blows up."""
    return _folder("sample_ckpts") / "run-blow-up"


def notebook(name: str) -> Path:
    return _folder("notebooks") / f"{name}.ipynb"
