"""What has moved to and from a tier below the device."""

from dataclasses import dataclass


@dataclass
class Traffic:
    read_pages: int = 0
    read_seconds: float = 0.0  # from each transfer's start to its end
    written_pages: int = 0
    write_seconds: float = 0.0
    dropped_writes: int = 0
    faults: int = 0

    def note_read(self, pages: int, seconds: float) -> None:
        self.read_pages += pages
        self.read_seconds += seconds

    def note_write(self, pages: int, seconds: float) -> None:
        self.written_pages += pages
        self.write_seconds += seconds

    def stats(self, page_bytes: int) -> dict[str, float]:
        moved = {"read_bytes": self.read_pages * page_bytes, "written_bytes": self.written_pages * page_bytes}
        return vars(self) | moved
