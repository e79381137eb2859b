"""What a client decides, apart from how it waits. It does no I/O and reads no clock."""
