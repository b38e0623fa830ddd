"""Measures the space that files take."""


def measure_disk_bytes(directory):
    """Return the allocated size of everything below `directory`, counting each inode once."""
    stats = (path.lstat() for path in directory.rglob("*"))
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())
