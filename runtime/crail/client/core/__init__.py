"""What a client decides, apart from how it waits. It does no I/O and reads no clock.

Each operation is a coroutine that gets its calls, transfers, pauses and the time from a `Driver`.
The blocking driver does each of those on the spot, so the coroutine never suspends and needs no
event loop. A driver for asyncio can suspend in them, and run the same code.

Generators that yield their requests would do too. But every request would then be an object that
travels up through each frame to an interpreter, and its reply would lose its type.

Each coroutine that is entered costs up to a microsecond, which shows in the smallest operations. So
a driver may take bytes from a buffer, or make the first attempt of a small call or read, by itself.
It enters the core for a failure, and for whatever takes several steps.

There are no asynchronous generators, because an event loop that happens to run in the caller's
thread would close them when it ends. Whatever goes on across calls, such as a listing, is an object
with a `next...` method.
"""
