"""What a client decides, apart from how it waits. It does no I/O and reads no clock.

Each operation is a coroutine that gets its calls, transfers, pauses and the time from a `Driver`.
The blocking driver does each of those on the spot, so the coroutine never suspends and needs no
event loop. A driver for asyncio can suspend in them, and run the same code.

Generators that yield their requests would do too. But every request would then be an object that
travels up through each frame to an interpreter, and its reply would lose its type.

Entering a coroutine takes about half a microsecond, which shows in the smallest operations. So a
few steps that cannot wait, such as copying from a buffer or a mapped arena, are plain functions. A
driver tries those first, and enters the coroutine if they decline. There are no asynchronous
generators, because an event loop that happens to run in the caller's thread would close them when
it ends. Whatever goes on across calls, such as a listing, is an object with a `next...` method.
"""
