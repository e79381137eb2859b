"""The driver for asyncio, and the client and files that it offers."""
