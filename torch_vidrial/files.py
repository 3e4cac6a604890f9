"""Writing files that other processes may be reading."""

import os
import uuid
from pathlib import Path


def publish(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, even if this process is killed midway."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
