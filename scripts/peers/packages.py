"""Programs from Debian's packages."""

import os
import shutil
import subprocess


def install(package: str) -> None:
    script = f"apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy {package}"
    subprocess.run(["sudo"] * (os.geteuid() != 0) + ["sh", "-c", script], check=True)


def program(name: str) -> str:
    """The program of this name, from the package of the same name if the machine lacks it."""
    if not shutil.which(name):
        install(name)
    return name
