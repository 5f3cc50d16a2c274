"""An environment for the simulators that we compare with. Run this to print its interpreter."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import platformdirs

# gossipy imports torchvision without asking for it, and that must match its torch.
REQUIREMENTS = (
    "gossipy-dfl==0.0.1",
    "torch==2.14.1",
    "torchvision==0.29.1",
    "simpy>=4.1,<5",
    "msgpack>=1.0",
)


def rivals_python() -> Path:
    """The first call installs several GB into the user's cache folder."""
    folder = platformdirs.user_cache_path("p2p-recon") / "rivals"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # Written last, so that an interrupted install is made again.
    receipt, wanted = folder / "installed.txt", "\n".join((sys.version, *REQUIREMENTS))
    if not (python.exists() and receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing gossipy and SimPy in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=os.name != "nt", with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS]
        subprocess.run(install, stdout=sys.stderr, check=True)
        subprocess.run([python, "-c", "import gossipy.simul, msgpack, simpy"], check=True)
        receipt.write_text(wanted)
    return python


if __name__ == "__main__":
    print(rivals_python())
